"""One controller that drives many workers."""
