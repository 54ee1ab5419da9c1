"""The command line: parse, call one public function, print."""

from .commands import main

__all__ = ["main"]
