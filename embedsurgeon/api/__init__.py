"""The public functions. Each reads top to bottom."""
