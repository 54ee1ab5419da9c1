"""Lines and tables on standard output. Whatever a text holds, it is shown as text."""

import shutil
import sys
import textwrap

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from ..evaluation.results import Table
from ..evaluation.wording import printable

STYLES = {"worse": "bold red", "better": "green", "within noise": "dim", "unchanged": "dim"}


def _width() -> int:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else 80


def _shown(text: str) -> str:
    """A model may write what the console's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    return printable(text).encode(encoding, "replace").decode(encoding)


def say(text: str = "") -> None:
    print(_shown(text))


def paragraph(text: str, bullet: str = "") -> None:
    width, indent = min(_width(), 100), " " * len(bullet)
    print(textwrap.fill(_shown(text), width, initial_indent=bullet, subsequent_indent=indent, break_on_hyphens=False))


def table(content: Table, prose: bool = False) -> None:
    """Columns of `prose` are equally wide and further apart."""
    drawn = RichTable(box=box.SIMPLE_HEAD, padding=(0, int(prose), 0, 0), show_edge=False, expand=prose)
    for title in content.header:
        drawn.add_column(Text(_shown(title)), overflow="fold", ratio=1 if prose else None)
    for row in content.rows:
        drawn.add_row(*(Text(_shown(cell), "" if prose else STYLES.get(cell, "")) for cell in row))
    Console(width=_width()).print(drawn)
