"""Python calls as messages, for RPC and Session."""
