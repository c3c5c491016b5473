"""Primitives with a body: scan, cond, the loops and checkpoint."""
