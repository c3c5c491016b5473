"""Slices whose bounds are abstract, as lazy arrays whose reductions, products and assignments are inner loops."""
