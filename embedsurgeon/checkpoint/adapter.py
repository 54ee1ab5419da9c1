"""A PEFT adapter's files, and the base model that they belong to."""

from collections.abc import Collection
from pathlib import Path

from ..errors import EmbedsurgeonError
from ..files import StrPath
from ..progress import note
from . import contents
from . import manifest as manifests
from .architecture import CLASSIFIER, REMEDY
from .source import Source
from .storage import Location, Storage

NAME_IT = "give the model that it was made for with --base."


class Adapter(Storage):
    CONFIG = contents.ADAPTER_CONFIG

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        if self.snapshot and contents.MANIFEST in self.files:
            self.snapshot.fetch([contents.MANIFEST], quiet=True)
        self.config = contents.read_json(self.folder / self.CONFIG)
        if "peft_type" not in self.config:
            raise self._refuse(f"has an {self.CONFIG} that is not PEFT's; give a PEFT adapter or a whole model.")
        if self.config.get("task_type") in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"):
            raise self._refuse(f"{CLASSIFIER}; {REMEDY}")

    def _entry_point(self, names: Collection[str]) -> str:
        for name in contents.ADAPTER_WEIGHTS:
            if name in names:
                return name
        raise self._refuse(f"has no {contents.ADAPTER_WEIGHTS[0]}; copy or download the adapter again.")

    def base(self, name: StrPath | Source | None, revision: str | None, trust_remote_code: bool) -> Source:
        """The model named or, by default, the one that the adapter names."""
        named = str(self.config.get("base_model_name_or_path") or "")
        if not name and (not named or (self.snapshot and Path(named).expanduser().is_dir())):
            # A file from the Hub does not get to choose among the user's folders.
            raise self._refuse(f"is an adapter that names no base model on the Hub; {NAME_IT}")
        name = name or named
        if str(name) == named and not Path(named).expanduser().is_dir():
            revision = revision or self.config.get("revision")
        try:
            base = name if isinstance(name, Source) else Source(name, revision, trust_remote_code)
        except EmbedsurgeonError as error:
            raise self._refuse(f"is an adapter, and its base {str(error).rpartition('; ')[0]}; {NAME_IT}") from None
        if manifests.NAME in self.files:
            made_for = manifests.base(manifests.read(self.folder)["source"])["sha256"]
            if made_for and made_for != base.digest:
                note(f"{self.label} was made for another model than {base.label}, and may not suit it.")
        return base

    def rows(self, embedding: str) -> int | None:
        """Of the input embedding, where the adapter holds it whole: it does if tokens were added for it."""
        module = "base_model.model." + embedding.removesuffix(".weight")
        keys = (key for key in (f"{module}.weight", f"{module}.base_layer.weight") if key in self.shards)
        return next((self.shards[key].specs[key].shape[0] for key in keys), None)
