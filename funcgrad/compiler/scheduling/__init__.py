"""The second stage: choosing between storing and recomputing, outlining long blocks, and allocating buffers."""
