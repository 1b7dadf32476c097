"""Turns options and requests into plans, and runs them. Nothing here is public."""
