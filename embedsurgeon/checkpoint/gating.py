"""Whether a source makes people accept its terms, which a copy of it must do too."""

import re
from contextlib import suppress
from pathlib import Path

from huggingface_hub import HfApi, errors

from ..errors import EmbedsurgeonError
from . import manifest as manifests
from .download import UNREACHABLE, Gated, Snapshot

TERMS = re.compile(r"\s*---\n((?!---).*\n)*?extra_gated_\w+ *:")  # a key in a card's front matter


def _has_terms(folder: Path) -> bool:
    """A card does not say how access is granted, so callers take the stricter way."""
    cards = (path.read_text(encoding="utf-8-sig", errors="replace") for path in folder.glob("README*.md"))
    return any(map(TERMS.match, cards))


def _recorded(source: manifests.Origin) -> Gated:
    """Earlier releases recorded nothing."""
    return source.get("gated", None if source["repo"] else False)


def _strictest(*found: Gated) -> Gated:
    return max(found, key=(False, None, "auto", "manual").index)


def of_source(folder: Path, snapshot: Snapshot | None) -> Gated:
    """For the manifest. A folder is gated if it is an edit of a gated model, or if its card has terms."""
    if snapshot:
        return snapshot.gated
    gated: Gated = False
    with suppress(EmbedsurgeonError):  # most folders have no manifest
        source = manifests.read(folder)["source"]
        gated = _strictest(_recorded(source), _recorded(manifests.base(source)))
    return "manual" if not gated and _has_terms(folder) else gated


def of_copy(source: manifests.Origin, folder: Path | None = None) -> Gated:
    """What a manifest's source calls for; an adapter's base counts too."""
    return _strictest(_own(source, folder), _own(source["base"], folder) if "base" in source else False)


def _own(source: manifests.Origin, folder: Path | None) -> Gated:
    """Where the manifest does not say, the Hub is asked, then the cards in `folder`."""
    gated = _recorded(source)
    if gated is None and source["repo"]:
        with suppress(*UNREACHABLE, errors.HFValidationError):
            return HfApi().model_info(source["repo"], timeout=20).gated or False
    settled = gated is not None and "gated" in source
    return "manual" if not settled and folder and _has_terms(folder) else gated
