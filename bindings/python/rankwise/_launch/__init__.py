"""Starts and supervises the processes of a job on this node. launcher.py is the entry point."""
