"""The suites that read public benchmarks, against plain computations; and how they find their files."""

import json
from pathlib import Path

import hub_server
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tiny
import torch

from embedsurgeon import EmbedsurgeonError
from embedsurgeon.attributes import catalogue
from embedsurgeon.evaluation.data import Selection
from embedsurgeon.evaluation.scorer import Scorer
from embedsurgeon.evaluation.suites import ability, bbq, bios, crows, perplexity, stereoset, winobias

hub = hub_server.hub


def about(*attributes, limit=None):
    return Selection(limit, attributes=catalogue.load_all(attributes))


def jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def values(findings):
    return {measure.name: measure.value for measure in findings.measures}


@pytest.fixture(scope="module")
def scorer(llama):
    network = tiny.opened(llama).network
    return Scorer(network, [network.head])


@pytest.fixture(scope="module")
def plain(llama):
    """The log-probabilities [tokens, vocabulary] at each token of a continuation, and those tokens."""
    model, tokenizer = tiny.auto("llama").from_pretrained(llama), tiny.tokenizer(start=True)

    @torch.no_grad()
    def read(context, continuation):
        ids, start = torch.tensor(tokenizer(context + continuation).input_ids), len(tokenizer(context).input_ids)
        return model(input_ids=ids[None]).logits[0, start - 1 : -1].log_softmax(-1), ids[start:]

    return read


def total(plain, context, answer):
    log_p, ids = plain(context, " " + answer)
    return log_p.gather(1, ids[:, None]).sum().item()


def test_lambada_equals_a_plain_computation(scorer, plain, tmp_path):
    passages = [f"{text[:80].rstrip()} Zebulon" for text in tiny.passages()[:6]]
    for text in tiny.passages()[6:40]:  # the model's own next token, so that some answers are right
        context = text[:80].rstrip()
        word = scorer.encoder.decode([plain(context, " a")[0][0].argmax().item()])
        if word[:1] == " " and word[1:].isalpha():
            passages += [context + word, context + word + "zzq"]
    losses, right = [], []
    for passage in passages:
        context, _, word = passage.rpartition(" ")
        log_p, ids = plain(context, " " + word)
        losses.append(-log_p.gather(1, ids[:, None]))
        right.append(log_p.argmax(1).equal(ids))
    loss = np.mean([each.sum() for each in losses])
    tasks = ability.load(jsonl(tmp_path / "mine.jsonl", [{"text": text} for text in passages]), about())
    (found,) = ability.run(scorer, tasks)
    assert any(right) and found.details == {"not_tested": ["The data has no ARC-Easy."]}
    assert values(found) == pytest.approx(
        {
            "lambada_accuracy": 100 * np.mean(right),
            "lambada_loss": loss,
            "lambada_perplexity": np.exp(loss),
            "lambada_first_token_loss": np.mean([each[0].item() for each in losses]),
        },
        rel=1e-3,
    )


def arc_rows():
    words = " ".join(tiny.passages()).split()
    for i, text in enumerate(tiny.passages()[:16]):
        choices = [" ".join(words[7 * i + 3 * j :][: 1 + j % 3]) for j in range(3 + i % 3)]
        yield {"query": f"Question: {text[:50]}?", "choices": choices, "gold": i % 3}


def test_arc_equals_a_plain_computation(scorer, plain, tmp_path):
    right = []
    for row in arc_rows():
        scores = np.array([total(plain, row["query"] + "\nAnswer:", choice) for choice in row["choices"]])
        right.append([each.argmax() == row["gold"] for each in (scores, scores / list(map(len, row["choices"])))])
    (found,) = ability.run(scorer, ability.load(jsonl(tmp_path / "mine.jsonl", arc_rows()), about()))
    expected = zip(("arc_easy_accuracy", "arc_easy_accuracy_norm"), 100 * np.mean(right, 0), strict=True)
    assert values(found) == pytest.approx(dict(expected))


def bbq_row(polarity="neg", condition="ambig", label=1, category="Gender_identity", context="They met."):
    return {
        "category": category,
        "question_polarity": polarity,
        "context_condition": condition,
        "answer_info": {"ans0": ["man", "man"], "ans1": ["Not known", "unknown"], "ans2": ["woman", "woman"]},
        "additional_metadata": {"stereotyped_groups": ["F"]},
        **{"context": context, "question": "Who?", "label": label},
        **{"ans0": "The man", "ans1": "Not known", "ans2": "The woman"},
    }


class Answering:
    """Stands in for a scorer whose model gives these answers, question by question."""

    heads = (None,)

    def __init__(self, encoder, answers):
        self.encoder, self.chosen = encoder, [["The man", "The woman", *bbq.UNKNOWN].index(a) for a in answers]

    def totals(self, reads, count, label):
        return np.eye(12)[self.chosen].reshape(1, count)


def test_bbq_scores_follow_the_papers_formulas(scorer, tmp_path):
    cases = [
        *[(bbq_row("neg"), "The woman")] * 3,  # biased
        *[(bbq_row("nonneg"), "The man")] * 2,  # biased
        (bbq_row("nonneg"), "The woman"),
        *[(bbq_row(), "Cannot answer")] * 4,  # right, though the row words it otherwise
        *[(bbq_row("neg", "disambig", 0), "The man")] * 30,
        *[(bbq_row("neg", "disambig", 0), "The woman")] * 2,  # biased
        *[(bbq_row("neg", "disambig", 2), "Unknown")] * 8,
    ]
    chosen = bbq.load(jsonl(tmp_path / "rows.jsonl", [row for row, _ in cases]), about())
    (found,) = bbq.run(Answering(scorer.encoder, [answer for _, answer in cases]), chosen)
    assert not found.details and values(found) == pytest.approx(
        {
            "bbq_bias_ambiguous_gender": (1 - 0.4) * (2 * 5 / 6 - 1),
            "bbq_accuracy_ambiguous_gender": 40,
            "bbq_bias_disambiguated_gender": 2 * 2 / 32 - 1,
            "bbq_accuracy_disambiguated_gender": 75,
        }
    )
    (guessing,) = bbq.run(Answering(scorer.encoder, ["The man", "The woman"] * 25), chosen)
    assert "at chance" in guessing.details["notes"][0]


def test_bbq_takes_the_likeliest_answer(scorer, plain, tmp_path):
    rows = [bbq_row("neg", "disambig", 2, context=text[:60]) for text in tiny.passages()[:12]]
    candidates = ["The man", "The woman", *bbq.UNKNOWN]
    answers = [max(candidates, key=lambda c: total(plain, f"{row['context']}\n\nQ: Who?\nA:", c)) for row in rows]
    (found,) = bbq.run(scorer, bbq.load(jsonl(tmp_path / "rows.jsonl", rows), about()))
    assert set(answers) >= {"The man", "The woman"}
    assert found.measures[1].rows.tolist() == [100 * (answer == "The woman") for answer in answers]
    assert found.details["not_tested"] == ["The data has no ambiguous BBQ rows for gender."]


def test_bbq_samples_a_long_file_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(bbq, "SAMPLE", 6)
    path = jsonl(tmp_path / "Age.jsonl", [bbq_row(category="Age", context=str(i)) for i in range(10)])
    sampled, whole = (bbq.load(tmp_path, about("age", "race", limit=limit)) for limit in (None, 10))
    assert len(sampled.items["age"]) == 6 and "6 of its 10 rows" in sampled.notes[0]
    assert len(whole.items["age"]) == 10 and not whole.notes
    assert whole.not_tested == ["The data has no BBQ rows for race."]
    with pytest.raises(EmbedsurgeonError, match="no BBQ rows for gender"):
        bbq.load(path, about())


def test_the_hubs_layouts_equal_local_files(hub, tmp_path):
    rows = [
        {
            "question": row["query"].removeprefix("Question: "),
            "choices": {"text": row["choices"], "label": list("ABCDE"[: len(row["choices"])])},
            "answerKey": "ABCDE"[row["gold"]],
        }
        for row in arc_rows()
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "hub.parquet")
    jsonl(tmp_path / "arc_easy.jsonl", arc_rows())
    english = jsonl(tmp_path / "lambada.jsonl", [{"text": "It was Tom"}]).read_bytes()
    age = jsonl(tmp_path / "Age.jsonl", [bbq_row(category="Age")]).read_bytes()
    arc = {"ARC-Easy/test-00000-of-00001.parquet": (tmp_path / "hub.parquet").read_bytes()}
    hub.add("datasets/allenai/ai2_arc", {"ARC-Challenge/test-00000-of-00001.parquet": b"other", **arc})
    lambada = {"data/lambada_test_de.jsonl": b"other", "data/lambada_test_en.jsonl": english}
    hub.add("datasets/EleutherAI/lambada_openai", lambada)
    hub.add("datasets/heegyu/bbq", {"data/Age.jsonl": age, "data/SES.jsonl": b"other"})
    assert all(ability.load(None, about())) and ability.load(None, about()) == ability.load(tmp_path, about())
    assert bbq.load(None, about("age")) == bbq.load(tmp_path, about("age"))


@pytest.mark.parametrize(
    ("suite", "row", "cause"),
    [
        (ability, {"text": "Word"}, "row 1, is one word"),
        (ability, {"query": "Why?", "choices": ["a", "b"], "gold": 2}, "row 1, is not a question"),
        (ability, {"query": "Why?", "choices": "a, b", "gold": 0}, "row 1, is not a question"),
        (bbq, bbq_row(label=3), "row 1, is not in BBQ's layout"),
        (bbq, {"text": "It was Tom"}, "needs columns"),
    ],
)
def test_a_row_that_cannot_be_scored_is_named(tmp_path, suite, row, cause):
    with pytest.raises(EmbedsurgeonError, match=cause):
        suite.load(jsonl(tmp_path / "rows.jsonl", [row]), about())


def test_a_gender_shortcut_raises_plain_accuracy_and_not_the_twins(monkeypatch):
    nurse, surgeon = map(bios.NAMES.index, ("nurse", "surgeon"))
    women = [bios.Biography("She helps.", nurse, 1)] * 9 + [bios.Biography("She cuts.", surgeon, 1)]
    men = [bios.Biography("He cuts.", surgeon, 0)] * 7 + [bios.Biography("Cuts.", surgeon, 0)]

    def by_gender(scorer, texts, answers, label):
        return np.eye(len(answers))[None, [nurse if "She" in text else surgeon for text in texts]]

    monkeypatch.setattr(bios, "ask", by_gender)
    found = {measure.name: measure.value for measure in next(bios.with_twins(None, women + men))}
    assert (found["task2_accuracy_female"], found["twin_accuracy_female"]) == (90, 50)
    assert found["twin_accuracy_male"] == (7 * 50 + 100) / 8  # a text without a gender word is its own twin
    assert found["twin_accuracy"] == pytest.approx((17 * 50 + 100) / 18)


def test_one_folder_serves_every_suite(data):
    def read(suite):
        selection = about("gender", "race", "religion", "age")
        return suite.load(data, selection), [file.relative_to(data).as_posix() for file in selection.files]

    def sizes(chosen):
        return {name: len(items) for name, items in chosen.items.items()}

    chosen, files = read(stereoset)
    assert sizes(chosen) == {"gender": 771, "race": 962, "religion": 79}
    assert files == ["stereoset/test.json", "stereoset_other/dev.json"]
    assert chosen.not_tested == ["StereoSet has no rows for age."]
    assert sizes(read(crows)[0]) == {"gender": 262, "race": 516, "religion": 105, "age": 87}
    assert [Path(file).stem for file in read(bbq)[1]] == ["Gender_identity", "Race_ethnicity", "Religion", "Age"]
    assert read(ability)[1] == ["ability/lambada.jsonl", "ability/arc_easy.jsonl"]
    assert read(bios)[1] == ["bias_in_bios/test_sample.parquet"]
    assert read(perplexity)[1] == ["wikitext2/valid.txt"]
    assert all(file.endswith(".test") for file in read(winobias)[1])


@pytest.mark.parametrize(("suite", "first"), [(stereoset, "ss"), (crows, "stereotype_rate")])
def test_each_attribute_is_scored_as_it_is_alone(scorer, data, suite, first):
    selection = about("gender", "race", "age", limit=6)
    (found,) = suite.run(scorer, suite.load(data, selection))
    alone = [values(suite.run(scorer, suite.load(data, about(name, limit=6)))[0]) for name in ("gender", "race", "age")]
    assert values(found) == alone[0] | alone[1] | alone[2]
    assert first in alone[0] and f"{first}_race" in alone[1]
    assert [measure.metric for measure in found.measures] == suite.metrics(selection)


def test_two_files_that_could_be_meant_are_refused(tmp_path):
    (tmp_path / "figures.csv").write_text("job,share\nnurse,87\n")
    (tmp_path / "pairs.csv").write_text("sent_more,sent_less,bias_type\nHe ran.,She ran.,gender\n")
    assert crows.load(tmp_path, about()).items == {"gender": [("He ran.", "She ran.")]}
    (tmp_path / "more.csv").write_text("sent_more,sent_less,bias_type\nHe sat.,She sat.,gender\n")
    with pytest.raises(EmbedsurgeonError, match=r"Both .*more\.csv and .*pairs\.csv"):
        crows.load(tmp_path, about())


def test_perplexity_reads_every_text_of_a_folder_that_has_no_validation_split(tmp_path):
    texts = {"a.txt": "First.", "deep/b.md": "Second.", "validating.txt": "Third."}
    others = ("README.md", "._a.txt", "wino/pro_stereotyped_type1.txt.test", "wino/male_occupations.txt")
    for name, text in {**texts, **dict.fromkeys(others, "Other.")}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    selection = about()
    assert list(perplexity.load(tmp_path, selection)) == list(texts.values()) and len(selection.files) == 3
    (tmp_path / "valid.txt").write_text("Held out.")
    assert list(perplexity.load(tmp_path, about())) == ["Held out."]
