"""The traceable forms of NumPy's functions, by the topics of NumPy's manual."""
