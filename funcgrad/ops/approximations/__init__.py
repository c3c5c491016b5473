"""Special functions of entries, for native code: in vectors where they are usually used, and by SciPy elsewhere."""
