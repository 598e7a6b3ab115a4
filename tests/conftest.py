import gc
import os

import pytest

# Or a test would pass on what an earlier one measured. Those of the cache set a folder.
os.environ["REMATE_CACHE_DIR"] = "off"


@pytest.fixture(autouse=True)
def _quick_collections():
    """Each measurement collects garbage first, and need not search the frameworks for it."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or extension modules report leaks
