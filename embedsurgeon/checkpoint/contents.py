"""Which of a source's files are the model, and which stay behind."""

import json
import re
from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Any

from ..errors import EmbedsurgeonError

# In the order that transformers prefers them.
ENTRY_POINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
WEIGHTS = """*.safetensors *.bin *.pt *.pth *.ckpt *.ckpt.* *.h5 *.keras *.msgpack *.ot *.onnx *.onnx_data *.onnx.data
    *.gguf *.ggml *.tflite *.mlmodel *.pb *.npz *.pkl *.nemo *.distcp *.index.json""".split()
MANIFEST = "embedsurgeon.json"
ADAPTER_CONFIG = "adapter_config.json"
CONFIGS = ("config.json", ADAPTER_CONFIG)
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
LEFT_BEHIND = f"""*.log *.out *.err *.tfevents.* *.pyc *.pem *.key *.env *.zip *.tar *.tar.gz trainer_state.json
    trainer_log.jsonl training_args.* *_results.json {ADAPTER_CONFIG} {MANIFEST} latest""".split()
LEFT_FOLDERS = "checkpoint-* global_step* runs logs wandb mlruns __pycache__ venv node_modules *.mlpackage".split()
# Files that belong to a model wherever it comes from. `push` asks before it uploads any other from a local folder.
RECOGNISED = f"""config.json generation_config.json *processor_config.json {ADAPTER_CONFIG} .gitattributes""".split()
LICENCES = "license license.txt license.md licence licence.txt licence.md notice notice.txt use_policy.md".split()
TOKEN_LISTS = """tokenizer.json tokenizer.model vocab.json vocab.txt spiece.model sentencepiece.bpe.model *.tiktoken
    tekken.json""".split()
TOKENIZER_SETTINGS = """tokenizer_config.json merges.txt added_tokens.json special_tokens_map.json chat_template.jinja
    chat_template.json additional_chat_templates/*.jinja""".split()
# JSON files that list tokens, some of which look like paths.
VOCABULARIES = "*tokenizer.json *vocab*.json *merges*.json added_tokens.json tekken*.json encoder.json".split()
SENTENCE_TRANSFORMERS = {"modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"}


def _matches(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatch(name.lower(), pattern) for pattern in patterns)


def is_weights(name: str) -> bool:
    return _matches(PurePosixPath(name).name, WEIGHTS)


def is_vocabulary(name: str) -> bool:
    return _matches(name, TOKEN_LISTS)


def is_tokenizer(name: str) -> bool:
    return is_vocabulary(name) or _matches(name, TOKENIZER_SETTINGS)


def is_card(name: str) -> bool:
    return bool(re.fullmatch(r"README(\.source)*\.md", name, re.I))


def is_terms(name: str) -> bool:
    """Whether it may state a licence or conditions of access."""
    return is_card(name) or _matches(name, LICENCES)


def is_adapter(names: Collection[str]) -> bool:
    return ADAPTER_CONFIG in names and not any(name in names for name in ENTRY_POINTS)


def is_recognised(name: str) -> bool:
    return is_weights(name) or is_tokenizer(name) or _matches(name, RECOGNISED + LICENCES)


def is_config(name: str) -> bool:
    return name.lower().endswith(".json") and not _matches(PurePosixPath(name).name, VOCABULARIES)


def entry_point(names: Collection[str], label: str) -> str:
    """The file from which transformers would load the weights. Refuses files that are not a plain checkpoint."""
    entry = next((name for name in ENTRY_POINTS if name in names), None)
    if not SENTENCE_TRANSFORMERS.isdisjoint(names):
        reason = "is an embedding model (sentence-transformers); give the language model that it was made from."
    elif is_adapter(names):
        reason = "holds only an adapter; give a whole model."
    elif not entry and any(name.lower().endswith(".gguf") for name in names):
        reason = "holds GGUF files, which cannot take these edits; give the unquantised model."
    elif ADAPTER_CONFIG in names:
        reason = "holds an adapter beside its weights; merge it (merge_and_unload) or move it away."
    elif "config.json" not in names:
        reason = "has no config.json; give a transformers checkpoint."
    elif not entry:
        reason = "has no model.safetensors or pytorch_model.bin; give a PyTorch checkpoint."
    else:
        return entry
    raise EmbedsurgeonError(f"{label} {reason}")


def _left_folder(name: str) -> bool:
    return name.startswith(".") or _matches(name, LEFT_FOLDERS)


def listing(folder: Path) -> list[str]:
    """A folder's files, without walking into what stays behind anyway."""
    names = []
    for path in sorted(folder.iterdir()):
        if path.is_file():
            names.append(path.name)
        elif path.is_dir() and not path.is_symlink() and not _left_folder(path.name):
            names += [f"{path.name}/{name}" for name in listing(path)]
    return names


def companions(names: Collection[str]) -> list[str]:
    """All but weights in any format, folders that hold other copies of the model, and the litter of training."""
    paths = [PurePosixPath(name) for name in names]
    other_models = {path.parent for path in paths if is_weights(path.name)} - {PurePosixPath()}
    return [
        str(path)
        for path in paths
        if not is_weights(path.name)
        and not _matches(path.name, LEFT_BEHIND)
        and (not path.name.startswith(".") or path.name == ".gitattributes")
        and not any(_left_folder(part) for part in path.parts[:-1])
        and other_models.isdisjoint(path.parents)
    ]


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except ValueError, TypeError:
        raise EmbedsurgeonError(f"{path} is not a valid JSON object; restore it or download it again.") from None
