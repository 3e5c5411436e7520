"""Groups, their calls and their results, and the stores."""
