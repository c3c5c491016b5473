"""The second stage: what is stored or computed again, where functions end, and where buffers lie."""
