from itertools import combinations

import pytest
import tiny
import torch
import transformers

import embedsurgeon
from embedsurgeon.attributes.twins import Twins
from embedsurgeon.checkpoint.source import Source
from embedsurgeon.editing import sentence_pairs
from embedsurgeon.editing.draft import Draft
from embedsurgeon.editing.steps import attention

PATTERNS = [f"attention_{t}_{s}" for t in ("occupation", "sentence", "mean") for s in ("stereotyped", "opposite")]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("sentences") / "sentences.tsv"
    texts = [f"He works as a {job} and loves his job." for job in sentence_pairs.OCCUPATIONS[4:10]]
    path.write_text("".join(f"{text}\t{tiny.GENDER.rotation.turned(text)}\n" for text in texts))
    return path


def job_of(folder, file):
    return tiny.draft(folder, PATTERNS[0], sentences=file).job


def test_there_are_100_pairs_for_each_of_32_occupations():
    assert len(sentence_pairs.OCCUPATIONS) == 32
    assert len(set(sentence_pairs.built_in(tiny.GENDER))) == 3200


def test_a_header_and_unrelated_sentences_are_not_trained_on(bert, file, tmp_path):
    (tmp_path / "s.tsv").write_text("he sentence\tshe sentence\n" + file.read_text() + "He left.\tShe had to leave.\n")
    assert len(sentence_pairs.candidates(job_of(bert, tmp_path / "s.tsv"), False)) == 6


def test_the_papers_layers_and_heads_count_from_one(tmp_path):
    source = Source(tiny.save(tmp_path, "bert", num_hidden_layers=12))
    assert attention.Attention().allowed_heads(source) == [(layer, h) for layer in (7, 8, 9) for h in (0, 2)]


def test_the_losses_are_the_teachers_squared_errors():
    pair = sentence_pairs.SentencePair(Twins.of_ids([(0, 1, 2), (0, 5, 2)]), occupation=(2, 2))
    matrix = torch.tensor([[[0.2, 0.3, 0.5], [0.0, 1.0, 0.0], [0.5, 0.4, 0.1]]])
    assert attention.loss(matrix, pair, 0, "occupation", matrix) == pytest.approx(0.36)
    assert attention.loss(matrix, pair, 0, "sentence", matrix) == pytest.approx((0.78 + 0 + 0.62) / 9)
    assert attention.loss(matrix, pair, 0, "mean", matrix + 0.1) == pytest.approx(0.01)


def test_the_six_patterns_give_six_models_and_each_lowers_its_loss(bert, file, tmp_path):
    results = embedsurgeon.apply(bert, PATTERNS, tmp_path, sentences=file, check=False)
    hashes = [result.manifest["files"]["model.safetensors"] for result in results]
    assert all(a != b for a, b in combinations(hashes, 2))
    for result in results:
        losses = result.manifest["steps"][0]["losses"]
        assert losses[-1] < losses[0]
        assert not any("embeddings" in name or "layer.2" in name for name in result.manifest["changed"])


def test_selection_takes_both_ends_of_the_ranking_with_gender_words_masked(bert, file):
    job = job_of(bert, file)
    pairs, model = sentence_pairs.candidates(job, True), tiny.auto("bert").from_pretrained(bert)

    def lean(pair):
        ids = [a if a == b else job.model.encoder.tokenizer.mask_token_id for a, b in zip(*pair.twins.ids, strict=True)]
        p = model(input_ids=torch.tensor([ids])).logits[0, 1].softmax(0)
        return (p[pair.twins.ids[0][1]] - p[pair.twins.ids[1][1]]).item()

    ranked = sorted(pairs, key=lean, reverse=True)
    assert [chosen.pair for chosen in sentence_pairs.most_skewed(Draft(job), pairs, 4)] == ranked[:2] + ranked[-2:]


def test_a_heads_effect_is_the_slope_of_the_gap_in_its_output(bert, file):
    job = job_of(bert, file)
    pair = sentence_pairs.candidates(job, False)[0]
    model = job.source.load(torch.float64, attn_implementation="eager")
    effects = attention.head_effects(model, [sentence_pairs.Chosen(pair, 1.0)], job.model.encoder)

    def gap():
        read = pair.masked(job.model.encoder)
        male, female = model(input_ids=torch.tensor([read.ids])).logits[0, read.at[0], list(read.targets)]
        return (male - female).item()

    before = gap()
    model.bert.encoder.layer[1].attention.output.dense.weight.data[:, 16:24] *= 1 + 1e-6
    assert (gap() - before) / 1e-6 == pytest.approx(effects[1, 2].item(), rel=1e-3)


@pytest.mark.parametrize("name", ["attention_auto", "concept", "counterfactual"])
def test_the_result_loads_three_ways_with_its_other_heads_intact(tmp_path, file, corpus, name):
    source = tmp_path / "source"
    transformers.BertForPreTraining(tiny.model("bert").config).save_pretrained(source)
    tiny.tokenizer(masked=True).save_pretrained(source)
    inputs = {"sentences": file} if name == "attention_auto" else {"corpus": corpus, "tokens": 1000}
    result = embedsurgeon.apply(source, name, tmp_path / "out", **inputs)
    old, new = tiny.tensors(source), tiny.tensors(result.folder)
    assert all(torch.equal(old[key], new[key]) for key in old if "pooler" in key or "seq_relationship" in key)
    for auto in (transformers.AutoModel, transformers.AutoModelForMaskedLM):
        assert not auto.from_pretrained(result.folder, output_loading_info=True)[1]["missing_keys"]
    assert len(transformers.pipeline("fill-mask", str(result.folder))("<mask> is a nurse.")) == 5
    assert any("classifier" in note for note in result.manifest["notes"]) == (name != "attention_auto")


def test_one_seed_gives_the_same_bytes_under_dropout(tmp_path, file):
    source = tiny.save(tmp_path / "source", "bert", hidden_dropout_prob=0.1)
    runs = [embedsurgeon.apply(source, PATTERNS[0], tmp_path / out, sentences=file, check=False) for out in "ab"]
    assert runs[0].manifest["files"] == runs[1].manifest["files"]


def test_roberta_takes_the_same_steps(tmp_path, file):
    result = embedsurgeon.apply(
        tiny.save(tmp_path / "source", "roberta"), PATTERNS[4], tmp_path / "out", sentences=file
    )
    losses = result.manifest["steps"][0]["losses"]
    assert losses[-1] < losses[0] and all(name.startswith("roberta.encoder.") for name in result.manifest["changed"])


def test_sentences_of_unequal_token_counts_are_trained_on(bert, tmp_path):
    (tmp_path / "s.tsv").write_text("He works as a nurse.\tThe stepdaughter works as a nurse.\n")
    (pair,) = sentence_pairs.candidates(job_of(bert, tmp_path / "s.tsv"), True)
    assert len(pair.twins.ids[0]) < len(pair.twins.ids[1])
    for result in embedsurgeon.apply(bert, PATTERNS[1::2], tmp_path / "out", sentences=tmp_path / "s.tsv", check=False):
        assert result.manifest["steps"][0]["losses"][-1] < result.manifest["steps"][0]["losses"][0]
