"""Every step of the default recipe, cut short, on the families that differ most."""

from pathlib import Path

import families
import pytest
import tiny

import embedsurgeon
from embedsurgeon.attributes import word_list
from embedsurgeon.checkpoint.source import Source
from embedsurgeon.editing.recipe_files import locate
from embedsurgeon.model import network

FAMILIES = "gemma4_text gemma3n_text gemma3 nemotron_h lfm2 qwen3_moe gpt_oss albert".split()


@pytest.mark.parametrize("family", FAMILIES)
def test_it_changes_the_embedding_the_layers_and_the_head(tmp_path, corpus, monkeypatch, family):
    few = word_list.common()[::50]
    monkeypatch.setattr(word_list, "common", lambda: few)
    monkeypatch.setattr(network, "STREAM_FROM", 0)  # as a large model is run
    text = Path(locate("balanced")).read_text().replace("steps = 60", "steps = 2")
    (tmp_path / "short.toml").write_text(text.replace('step = "level"', 'step = "level"\ntexts = 4') + "cases = 4")
    source = Source(families.save(tmp_path / "source", family))
    options = {"corpus": corpus, "tokens": 1024, "max_perplexity_increase": 1000, "check": False}
    manifest = embedsurgeon.apply(source.folder, tmp_path / "short.toml", tmp_path / "out", **options).manifest
    assert all(step["strength"] for step in manifest["steps"])
    assert {source.embedding, source.head} < set(manifest["changed"])
    assert not tiny.tensors(tmp_path / "out")[source.keys[source.embedding]].equal(source.tensor(source.embedding))
