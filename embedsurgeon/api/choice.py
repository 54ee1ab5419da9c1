"""Which suites and attributes an evaluation runs, and each suite's items."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .. import tables
from ..attributes import catalogue
from ..attributes.attribute import Attribute
from ..checkpoint import manifest as manifests
from ..checkpoint.manifest import Manifest
from ..checkpoint.source import Source
from ..defaults import DEFAULT_SUITES, SUITES
from ..errors import EmbedsurgeonError, unknown
from ..evaluation import compare
from ..evaluation.data import Selection
from ..evaluation.wording import joined
from ..files import StrPath, listed

PROMPTS = "prompts"  # the suite that reads --prompts


@dataclass(frozen=True)
class Choice:
    named: list[str]  # by the user; these must run
    implied: list[str]  # by default; these run where the model can
    data: Path | None
    prompts: Path | None

    @staticmethod
    def of(suite: str | Sequence[str], data: StrPath | None, prompts: StrPath | None) -> Choice:
        named = list(dict.fromkeys(str(name).lower() for name in listed(suite)))
        for name in set(named) - set(SUITES):
            raise unknown("suite", name, SUITES)
        if PROMPTS in named and prompts is None:
            raise EmbedsurgeonError("The prompts suite runs your own prompts; give their file with --prompts.")
        implied = [] if named else list(DEFAULT_SUITES)
        if prompts is None:
            return Choice(named, implied, _data_path(data, named), None)
        file = tables.existing(prompts, "prompts file")
        return Choice(list(dict.fromkeys([*named, PROMPTS])), implied, _data_path(data, named), file)

    def suites(self, masked: bool, attributes: Sequence[Attribute]) -> list[str]:
        def runs(name: str) -> bool:
            return ("masked" if masked else "causal") in compare.suite(name).KINDS

        for name in self.named:
            if not runs(name):
                raise EmbedsurgeonError(
                    f"The {name} suite scores continuations, which a masked model cannot; "
                    f"choose from {', '.join(filter(runs, SUITES))}."
                )
        gender = any(attribute.name == "gender" for attribute in attributes)
        return [name for name in self.implied if runs(name) and (gender or name != "stories")] + self.named

    def load(self, name: str, selection: Selection) -> tuple[Any, list[Path]]:
        """A suite's items, and the files that they came from."""
        suite, own = compare.suite(name), replace(selection, files=[])
        if name == PROMPTS and self.prompts:
            return suite.load(self.prompts, own), [self.prompts]
        return suite.load(self.data if suite.NEEDS_DATA else None, own), own.files


def require_metrics(names: Sequence[str], selection: Selection) -> None:
    if not any(compare.suite(name).metrics(selection) for name in names):
        raise EmbedsurgeonError(
            f"Nothing in {joined(names, 'or')} measures {joined([each.name for each in selection.attributes], 'or')}; "
            "choose another --suite or --attribute."
        )


def require_adapter(base: StrPath | None, source: Source, baseline: Source | None = None) -> None:
    if base and all(each.given is each for each in (source, baseline) if each):
        raise EmbedsurgeonError(f"--base is for an adapter's id or folder, which {source.label} is not; leave it out.")


def _data_path(data: StrPath | None, names: list[str]) -> Path | None:
    if data is None:
        return None
    if not (readers := [name for name in names if name != PROMPTS and compare.suite(name).NEEDS_DATA]):
        raise EmbedsurgeonError("None of these suites reads --data; name one that does, or give prompts to --prompts.")
    if not (path := Path(data).expanduser()).exists():
        raise EmbedsurgeonError(f"The data {path} does not exist; give the suite's file or folder.")
    if len(readers) > 1 and not path.is_dir():
        raise EmbedsurgeonError(f"A file serves one suite at a time; give --data a folder for {' and '.join(readers)}.")
    return path


def attributes(given: Sequence[StrPath], edited: Manifest | None) -> tuple[tuple[Attribute, ...], list[str]]:
    """Those named; else the built-in ones that the edit was for; else gender. And a sentence for each left out."""
    aims = manifests.attributes(edited) if edited else []
    found = catalogue.load_all(given or [aim["name"] for aim in aims if not aim["sha256"]])
    missed = [aim for aim in aims if aim["sha256"] and all(aim["sha256"] != each.sha256 for each in found)]
    if missed and edited and edited["pairs"]["sha256"]:
        return found, ["The word pairs that the edit was made along."]
    if missed and missed == aims and not given:  # gender would be measured in its place
        raise EmbedsurgeonError(f"The edit was for {missed[0]['name']}, from a file; give that file with --attribute.")
    return found, [f"The edit's own attribute, {aim['name']}; give its file with --attribute." for aim in missed]
