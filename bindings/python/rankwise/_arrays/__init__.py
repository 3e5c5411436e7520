"""Views of the arrays of NumPy, torch and other frameworks, as the native module takes them."""
