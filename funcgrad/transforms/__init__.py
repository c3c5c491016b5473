"""Reverse mode, forward mode, batching and staging, and the transforms that are built from them."""
