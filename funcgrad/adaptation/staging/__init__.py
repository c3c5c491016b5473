"""Python's own loops and branches, as nodes of a graph."""
