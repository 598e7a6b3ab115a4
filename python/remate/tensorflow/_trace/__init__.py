"""From a traced function to a graph of known sizes, and from its plan to a function that runs."""
