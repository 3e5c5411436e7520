"""What is behind rankwise.testing."""
