"""One file a method. Each has a `Settings` class and `run(subject, settings)`."""
