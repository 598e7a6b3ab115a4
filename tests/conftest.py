import os

# Or a test would pass on what an earlier one measured. Those of the cache set a folder.
os.environ["REMATE_CACHE_DIR"] = "off"
