"""A model that runs: its tokens, its forward pass, the text that it reads and writes, its devices and processes."""
