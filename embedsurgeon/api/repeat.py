"""A manifest as the recipe: the inputs of an earlier run, taken from it or checked against it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from .. import tables
from ..attributes import catalogue
from ..checkpoint import manifest as manifests
from ..checkpoint import merging
from ..checkpoint.manifest import Manifest, Origin
from ..checkpoint.source import Source
from ..checkpoint.storage import Storage
from ..editing.job import Job, Options
from ..errors import EmbedsurgeonError
from ..files import StrPath, file_hash
from ..passages import located


@contextmanager
def source(
    runs: Sequence[Manifest],
    model: StrPath | None,
    revision: str | None,
    trust_remote_code: bool,
    base: StrPath | Source | None = None,
    dry_run: bool = False,
) -> Iterator[Source]:
    """The one model that all these runs edited, opened and hashed once; without any, the one named."""
    origins = [run["source"] for run in runs]
    if not (model := model or (origins[0]["repo"] if origins else model)) and origins:
        raise EmbedsurgeonError("That run edited a local model; name it again with --model.")
    if model is None:
        raise EmbedsurgeonError("No model is named; give --model a Hub id or a folder.")
    bases = [origin["base"] for origin in origins if "base" in origin]
    base = base or (bases[0]["repo"] if bases else None)
    pins = revision or _pinned(model, origins), _pinned(base, bases)
    with merging.opened(model, pins[0], trust_remote_code, base, pins[1], dry_run) as found:
        for earlier in runs:
            recorded = earlier["source"]
            if not (_is(found.given, recorded) and _is(found.base, manifests.base(recorded))):
                raise EmbedsurgeonError(
                    f"{model} is not the model that run edited; give that one, or --recipe {earlier['recipe']['name']}."
                )
        yield found


def _pinned(name: object, origins: Sequence[Origin]) -> str | None:
    revisions = (origin["revision"] for origin in origins if origin["repo"] == str(name))
    return None if Path(str(name)).is_dir() else next(revisions, None)


def _is(found: Storage, recorded: Origin) -> bool:
    if recorded["repo"]:
        return (found.snapshot.commit if found.snapshot else found.folder.name) == recorded["revision"]
    return found.digest == recorded["sha256"]


def options(runs: Sequence[Manifest], given: Options) -> Options:
    for earlier in runs:
        given = _options(earlier, given)
    return given


def _options(earlier: Manifest, given: Options) -> Options:
    values = given._asdict()
    for option in ("tokens", "seed", "max_perplexity_increase"):
        if values[option] not in (None, earlier[option]):
            flag = "--" + option.replace("_", "-")
            raise EmbedsurgeonError(f"That run used {flag} {earlier[option]}; leave {flag} out to repeat it.")
        values[option] = earlier[option]
    files = {"corpus": earlier["corpus"], "pairs": earlier["pairs"], "sentences": earlier["sentences"]}
    for option, record in files.items():
        recorded, name = record or {}, values[option]
        if option == "corpus" and not recorded:  # its steps read none, though another recipe beside it may
            continue
        if recorded.get("sha256"):
            if not name:
                raise EmbedsurgeonError(f"That run used a local {option} file; name it again with --{option}.")
            digest = located(name)[1] if option == "corpus" else file_hash(tables.existing(name, f"{option} file"))
            if digest != recorded["sha256"]:
                raise EmbedsurgeonError(f"{name} is not the {option} that run used (its hash differs); give that one.")
        elif name not in (None, recorded.get("source")):
            raise EmbedsurgeonError(f"That run did not use {name}; leave --{option} out to repeat it.")
        elif option == "corpus":
            values[option] = recorded.get("source")
    if not given.pairs:
        values["attributes"] = _attributes(earlier, given.attributes)
    return Options(**values)


def _attributes(earlier: Manifest, given: Sequence[StrPath]) -> list[StrPath]:
    """In the recorded order. A built-in attribute is known by its name, and a file by its hash."""
    recorded = manifests.attributes(earlier)
    offered = {(found := catalogue.load(name)).sha256 or found.name: name for name in given}
    if any(each["sha256"] and each["sha256"] not in offered for each in recorded):
        raise EmbedsurgeonError("That run used a local attribute file; name that same file again with --attribute.")
    names = [offered.pop(each["sha256"] or each["name"], each["name"]) for each in recorded]
    if offered:
        raise EmbedsurgeonError(f"That run did not use {offered.popitem()[1]}; leave it out to repeat the run.")
    return names


def confirm(earlier: Manifest, job: Job) -> None:
    if earlier["corpus"] and job.corpus.text and job.corpus.record != earlier["corpus"]:
        raise EmbedsurgeonError(
            f"The corpus now gives other text than in that run; use --recipe {earlier['recipe']['name']} for a new one."
        )
