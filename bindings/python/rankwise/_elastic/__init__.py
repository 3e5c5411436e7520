"""The elastic loop. rankwise.elastic has its public names."""
