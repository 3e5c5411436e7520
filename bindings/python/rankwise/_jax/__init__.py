"""What is behind rankwise.jax."""
