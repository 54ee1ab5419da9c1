"""Every step of the default recipe, cut short, on the families that differ most."""

from pathlib import Path

import families
import pytest
import tiny
import torch
from adapters import agree, logits, plain

import embedsurgeon
from embedsurgeon.attributes import word_list
from embedsurgeon.checkpoint.source import Source
from embedsurgeon.editing import recipe
from embedsurgeon.editing.job import Job, Options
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
    words, *others, _ = manifest["steps"]  # this tokenizer has no Yes
    assert all(step["strength"] for step in others)
    if family in ("gemma3n_text", "lfm2"):  # servers take their tie for granted
        assert "stays its head" in words["summary"]
        assert plain(tmp_path / "out", family).config.tie_word_embeddings
        assert {source.embedding} < set(manifest["changed"])
    else:
        assert words["strength"] and {source.embedding, source.head} < set(manifest["changed"])
    assert not tiny.tensors(tmp_path / "out")[source.keys[source.embedding]].equal(source.tensor(source.embedding))


@pytest.mark.parametrize("attribute", ["gender", "age"])
def test_a_tie_that_servers_take_for_granted_is_kept(tmp_path, corpus, monkeypatch, attribute):
    few = word_list.common()[::50]
    monkeypatch.setattr(word_list, "common", lambda: few)
    source = Source(tiny.save(tmp_path / "source", "gemma2"))
    options = {"attribute": attribute, "corpus": corpus, "tokens": 1024, "max_perplexity_increase": 1000}
    result = embedsurgeon.apply(source.folder, "quick", tmp_path / "out", check=False, **options)
    saved = plain(result.folder, "gemma2")
    assert saved.config.tie_word_embeddings and not result.manifest["notes"]
    assert tiny.tensors(result.folder).keys() == tiny.tensors(source.folder).keys()
    assert not agree(saved, plain(source.folder, "gemma2"))

    # The budget measured the model that is served: the saved one, with its one matrix.
    job = Job.of(source, Options(corpus, 1024), torch.device("cpu"), recipe.needs([recipe.load("quick")]))

    def loss(model):
        with torch.no_grad():
            rows = [model(torch.tensor([read.ids])).logits[0, list(read.at)] for read in job.corpus.scored]
        targets = torch.tensor([token for read in job.corpus.scored for token in read.targets])
        return torch.nn.functional.cross_entropy(torch.cat(rows), targets)

    rise = 100 * torch.expm1(loss(saved) - loss(plain(source.folder, "gemma2")))
    assert result.manifest["steps"][2]["validation_perplexity_increase"]["mean"] == pytest.approx(float(rise), abs=0.02)

    loaded = plain(source.folder, "gemma2")
    embedsurgeon.apply(loaded, "quick", tokenizer=tiny.tokenizer(start=True), check=False, **options)
    assert loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight
    assert torch.equal(logits(loaded), logits(saved))


def test_a_published_recipe_unties_such_a_head_and_says_so(tmp_path):
    result = embedsurgeon.apply(tiny.save(tmp_path / "source", "gemma2"), "concept", tmp_path / "out", check=False)
    assert not plain(result.folder, "gemma2").config.tie_word_embeddings
    assert "drops or refuses" in result.manifest["notes"][0]


def test_a_kept_tie_leaves_the_words_alone_so_that_the_fit_has_the_budget(tmp_path, corpus):
    options = {"corpus": corpus, "tokens": 1024, "max_perplexity_increase": 1000, "check": False}
    (tmp_path / "r.toml").write_text(
        'servable = true\n[[steps]]\nstep = "words"\n[[steps]]\nstep = "symmetry"\nsteps = 2'
    )
    source = Source(tiny.save(tmp_path / "source", "gemma2"))
    manifest = embedsurgeon.apply(source.folder, tmp_path / "r.toml", tmp_path / "out", **options).manifest
    assert manifest["changed"] and not {source.embedding, source.head} & set(manifest["changed"])
    assert "Methods: embedsurgeon's symmetry edit." in (tmp_path / "out/README.md").read_text()
