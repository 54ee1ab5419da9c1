"""The model card, and evaluation results added to it later."""

import re
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard, ModelCardData
from jinja2 import Environment, PackageLoader, StrictUndefined

from ..checkpoint import manifest as manifests
from ..checkpoint.manifest import CARD, Manifest
from ..defaults import ADAPTER
from ..evaluation.results import Evaluation
from ..evaluation.summary import summaries
from ..evaluation.wording import joined, printable
from ..files import file_hash, replacing, to_json, write_text
lazy from . import plots

SOURCE_CARD = "README.source.md"
FIGURE = "embedsurgeon-{suite}.png"
INHERITED = ("license", "license_name", "license_link", "language", "extra_gated_prompt", "extra_gated_fields")
FRONT_MATTER = re.compile(r"\s*---\n(.*?)\n---[ \t]*(\n|$)", re.S)
MARKUP = re.compile(r"[\\`*<|&#~$]|(?<=\])[(\[:]|\b_|_\b|(?<=\w):(?=//)|^[>\[]|^[-+](?!\d)")
RECIPE_HEADING = "## The recipe"  # in the template; results go above it
PRIVATE = "prompts"  # the suite whose details quote a user's own text


def plain(text: object) -> str:
    """Users' text, made inert in Markdown."""
    escaped = MARKUP.sub(lambda match: f"&#{ord(match[0])};", " ".join(printable(text).split()))
    return re.sub(r"^(\d+)([.)] )", r"\1\\\2", escaped)  # nor the start of a numbered list


def _render(template: str, **values: Any) -> str:
    loader = PackageLoader("embedsurgeon.publish")
    environment = Environment(loader=loader, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"plain": plain, "joined": joined}
    return environment.get_template(template).render(**values)


def command(manifest: Manifest) -> str:
    """Repeats the run. Local inputs are known by hash only, so they appear as placeholders."""
    words = ["embedsurgeon", "apply", "--recipe", manifests.NAME]
    source = manifest["source"]
    words += (
        ["--model", source["repo"], "--revision", str(source["revision"])] if source["repo"] else ["--model", "FOLDER"]
    )
    if "base" in source and not source["base"]["repo"]:
        words += ["--base", "BASE_FOLDER"]
    for option in ("corpus", "pairs", "sentences"):
        if (manifest[option] or {}).get("source") == "file":
            words += [f"--{option}", f"{option.upper()}_FILE"]
    if not manifest["pairs"]["sha256"]:
        words += ["--attribute", "ATTRIBUTE_FILE"] * sum(bool(a["sha256"]) for a in manifest.get("attributes", ()))
    return shlex.join([*words, "--output", "../reproduced", *["--trust-remote-code"] * source["remote_code"]])


def _inherited(folder: Path) -> dict[str, Any]:
    """Read here, because ModelCard gives up on a whole card for a fault in a field that we do not need."""
    try:
        block = FRONT_MATTER.match((folder / SOURCE_CARD).read_text(encoding="utf-8-sig", errors="replace"))
        data = block and yaml.safe_load(block[1])
    except OSError, ValueError, yaml.YAMLError:
        return {}
    if not isinstance(data, dict):
        return {}
    if "language" in data:  # YAML 1.1 reads Norwegian's code as false
        languages = data["language"] if isinstance(data["language"], list) else [data["language"]]
        data["language"] = ["no" if code is False else code for code in languages if code is not None]
    return {key: data[key] for key in INHERITED if data.get(key)}


def _outcome(check: Evaluation | None) -> str:
    """What the title says of an edit that was not shown to lower bias."""
    if not check:
        return "not checked"
    if check.more_bias():
        return "some bias fell and some rose" if check.less_bias() else "bias rose"
    return "the check is incomplete" if check.unmeasured() else "no significant change in bias"


def _title(manifest: Manifest, check: Evaluation | None) -> str:
    """It claims less bias only for the attributes where the check found less."""
    names = [each["name"] for each in _aims(manifest)]
    edited = f"edited for {joined(names)}" if names else "edited along a list of word pairs"
    if not (check and check.improved):
        return f"{edited}: {_outcome(check)}"
    fell = dict.fromkeys(check.metric(change).attribute or "other" for change in check.decided("better", "bias"))
    if not names:
        return edited
    return f"edited for less {joined(names)} bias" if set(names) <= set(fell) else f"{edited}: less {joined(fell)} bias"


def _aims(manifest: Manifest) -> list[dict[str, Any]]:
    """Word pairs name no attribute."""
    return [] if manifest["pairs"]["sha256"] else manifests.attributes(manifest)


def _tags(manifest: Manifest, improved: bool) -> list[str]:
    names = (re.sub(r"\W+", "-", each["name"].lower()).strip("-") for each in _aims(manifest))
    return ["embedsurgeon", *["debiased"] * improved, *(f"{name}-bias" for name in names if name)]


def write(folder: Path, manifest: Manifest) -> None:
    source = manifest["source"]
    check = Evaluation.from_json(manifest["check"]) if manifest["check"] else None
    improved = bool(check and check.improved)
    base, adapter = manifests.base(source), manifests.form(manifest) == ADAPTER
    data = ModelCardData(
        library_name="peft" if adapter else "transformers",
        pipeline_tag="fill-mask" if source["kind"] == "masked" else "text-generation",
        tags=_tags(manifest, improved) + ["lora"] * adapter,
        base_model=base["repo"],
        base_model_relation=("adapter" if adapter else "finetune") if base["repo"] else None,
        **_inherited(folder),
    )
    body = _render(
        "card.md.jinja",
        credits=[step["credit"] for step in manifest["steps"] if not step["summary"].startswith("Skipped")],
        manifest=manifest,
        base=base,
        adapter=adapter,
        title=_title(manifest, check),
        aims=_aims(manifest),
        command=command(manifest),
        check=check,
        summary=check and summaries(check)[0],
        source_card=SOURCE_CARD if (folder / SOURCE_CARD).exists() else None,
    )
    ModelCard(f"---\n{data.to_yaml()}\n---\n\n{body}").save(folder / CARD)


def _with_section(text: str, suite: str, body: str) -> str:
    start, end = f"<!-- embedsurgeon:{suite} -->", f"<!-- /embedsurgeon:{suite} -->"
    section = f"{start}\n{body}{end}"
    before, _, rest = text.partition(start)
    if end in rest:
        return before + section + rest.partition(end)[2]
    text = text.replace(start, "")  # a mark that lost its end would claim the user's text next time
    if heading := re.search(rf"^{RECIPE_HEADING}\r?$", text, re.M):
        return f"{text[: heading.start()]}{section}\n\n{text[heading.start() :]}"
    return f"{text}\n\n{section}\n"


def _without_claim(text: str, manifest: Manifest) -> str:
    """Takes back the title and the tag that we wrote, which a later result contradicts."""
    check = Evaluation.from_json(manifest["check"]) if manifest["check"] else None
    if not (check and check.improved):
        return text
    text = text.replace(plain(_title(manifest, check)), "edited: some bias fell and some rose", 1)
    return re.sub(r"^- debiased\r?\n", "", text, count=1, flags=re.M)


def update(folder: Path, evaluation: Evaluation) -> None:
    """Adds or replaces one marked section for each suite. What the user wrote stays as it was."""
    manifest = manifests.read(folder)
    card = folder / CARD
    ours = card.exists() and file_hash(card) == manifest["files"].get(CARD)
    text = card.read_bytes().decode("utf-8", "surrogateescape") if card.exists() else ""
    labels = evaluation.models
    repo, digest = (evaluation.settings[f"baseline_{key}"] for key in ("repo", "sha256"))
    local = "source" if digest == manifest["source"]["sha256"] else f"another model ({str(digest)[:12]})"
    names = {labels[0]: repo or local, labels[-1]: "this model"}  # a label may be a local path
    evaluation = evaluation.renamed(names)
    evaluation = replace(evaluation, details=[each for each in evaluation.details if each["suite"] != PRIVATE])
    for suite in evaluation.suites:
        name, own = FIGURE.format(suite=suite), evaluation.only(suite)
        if plot := plots.by_item(own, suite):
            with replacing(folder / name) as scratch:
                scratch.write_bytes(plots.png(plot.figure))
            manifest["files"][name] = file_hash(folder / name)
        values = {"summary": summaries(own, whole=False)[0], "plot": plot, "image": name}
        text = _with_section(text, suite, _render("evaluation.md.jinja", suite=suite, evaluation=own, **values))
        if names[labels[0]] in ("source", manifest["source"]["repo"]):
            manifest.setdefault("rose_later", {})[suite] = own.more_bias()
    if any(manifest.get("rose_later", {}).values()):
        text = _without_claim(text, manifest)
    with replacing(card) as scratch:
        scratch.write_bytes(text.encode("utf-8", "surrogateescape"))
    if ours:  # a card that the user edited stays marked as changed, so that --overwrite spares it
        manifest["files"][CARD] = file_hash(card)
    write_text(folder / manifests.NAME, to_json(manifest))
