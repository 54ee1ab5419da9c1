"""Where a recipe is. The command line asks before its slow imports."""

from pathlib import Path

from .. import tables
from ..checkpoint.contents import MANIFEST
from ..errors import unknown
from ..files import StrPath


def built_in() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parent / "recipes"  # wheel, checkout
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def locate(name: StrPath) -> Path:
    known = built_in()
    if str(name).lower() in known:
        return known[str(name).lower()]
    path = Path(name).expanduser()
    if (path / MANIFEST).is_file():
        return path / MANIFEST
    if path.is_file() or path.suffix or len(path.parts) > 1:
        return tables.existing(path, "recipe")
    raise unknown("recipe", str(name), known)
