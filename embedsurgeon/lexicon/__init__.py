"""Words: pairs, their tokens, and rewriting text."""
