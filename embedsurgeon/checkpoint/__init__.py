"""Checkpoints as files: reading, writing, verifying and publishing them."""
