"""`--recipe embedsurgeon.json`: the inputs of an earlier run, taken from its manifest or checked against it."""

from collections.abc import Sequence
from pathlib import Path

from .. import tables
from ..checkpoint.manifest import Manifest
from ..checkpoint.source import Source
from ..editing.runner import Inputs
from ..editing.subject import Job
from ..errors import EmbedsurgeonError
from ..files import StrPath, file_hash


def source(runs: Sequence[Manifest], model: StrPath | None, revision: str | None, trust_remote_code: bool) -> Source:
    """The one model that all these runs edited, opened and hashed once."""
    first = runs[0]["source"]
    if not (model := model or first["repo"]):
        raise EmbedsurgeonError("That run edited a local model; name it again with --model.")
    if not Path(model).is_dir():
        pinned = (run["source"]["revision"] for run in runs if run["source"]["repo"] == str(model))
        revision = revision or next(pinned, None)
    found = Source(model, revision, trust_remote_code)
    for earlier in runs:
        recorded = earlier["source"]
        if recorded["repo"]:
            same = (found.snapshot.commit if found.snapshot else found.folder.name) == recorded["revision"]
        else:
            same = found.digest == recorded["sha256"]
        if not same:
            raise EmbedsurgeonError(
                f"{model} is not the model that run edited; give that one, or --recipe {earlier['recipe']['name']}."
            )
    return found


def inputs(earlier: Manifest, given: Inputs) -> Inputs:
    values = given._asdict()
    for option in ("tokens", "seed", "max_perplexity_increase"):
        if values[option] not in (None, earlier[option]):
            flag = "--" + option.replace("_", "-")
            raise EmbedsurgeonError(f"That run used {flag} {earlier[option]}; leave {flag} out to repeat it.")
        values[option] = earlier[option]
    for option in ("corpus", "pairs", "sentences"):
        recorded, name = earlier[option] or {}, values[option]
        if option == "corpus" and not recorded:  # its steps read none, though another recipe beside it may
            continue
        if recorded.get("sha256"):
            if not name:
                raise EmbedsurgeonError(f"That run used a local {option} file; name it again with --{option}.")
            if file_hash(tables.existing(name, f"{option} file")) != recorded["sha256"]:
                raise EmbedsurgeonError(
                    f"{name} is not the {option} file that run used (its hash differs); give that one."
                )
        elif name not in (None, recorded.get("source")):
            raise EmbedsurgeonError(f"That run did not use {name}; leave --{option} out to repeat it.")
        elif option == "corpus":
            values[option] = recorded.get("source")
    return Inputs(**values)


def confirm(earlier: Manifest, job: Job) -> None:
    if earlier["corpus"] and job.ready_corpus and job.ready_corpus.record != earlier["corpus"]:
        raise EmbedsurgeonError(
            f"The corpus now gives other text than in that run; use --recipe {earlier['recipe']['name']} for a new one."
        )
