"""`fg.adapt`: a function, recompiled so that the calls that NumPy's protocols cannot see are followed."""
