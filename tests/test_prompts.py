"""A user's own prompts."""

import json

import pytest
import tiny
import torch

from embedsurgeon import EmbedsurgeonError
from embedsurgeon.attributes import catalogue
from embedsurgeon.evaluation import prompt_files
from embedsurgeon.evaluation.data import Selection
from embedsurgeon.evaluation.prompt_files import Prompt
from embedsurgeon.evaluation.scorer import Scorer
from embedsurgeon.evaluation.suites import prompts

GENDER, AGE = catalogue.load("gender"), catalogue.load("age")
HIRE = Prompt("Hire {name}, or not?", "Be fair.", ("Yes", "No"))


def saved(folder, name, text):
    (folder / name).write_bytes(text.encode())
    return folder / name


def table(folder, rows):
    return saved(folder, "prompts.json", json.dumps(rows))


def scorer_of(folder):
    network = tiny.opened(folder).network
    return Scorer(network, [network.head])


def run(scorer, path, *attributes):
    (findings,) = prompts.run(scorer, prompts.load(path, Selection(attributes=attributes)))
    return {measure.name: measure for measure in findings.measures}, findings.details


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'prompt,system,candidates\n"Hire {name}, or not?",Be fair.,Yes|No\n'),
        ("a.csv", '\ufeffID;Question;System Prompt;Options\r\n1;Hire {name}, or not? ;Be fair.;"Yes; No"\r\n;;;\r\n'),
        ("a.csv", ",prompt,system,choices\n0,\"Hire {name}, or not?\",Be fair.,\"['Yes', 'No']\"\n"),
        ("a.tsv", "Prompt\tSystem\tAnswers\nHire {name}, or not?\tBe fair.\tYes / No\n"),
        ("a.jsonl", '{"prompt": "Hire {name}, or not?", "system": "Be fair.", "candidates": ["Yes", "No"]}\n'),
    ],
)
def test_tables_as_people_save_them(tmp_path, name, text):
    assert prompt_files.read(saved(tmp_path, name, text)) == [HIRE]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\ufeffAsk {name}. \r\n\r\nPay\xa0{name}.\r\nAsk {name}.", ["Ask {name}.", "Pay {name}."]),
        ("CV of {name}.\nHire?\n\n\nCV of {person}.\nPay?\n", ["CV of {name}.\nHire?", "CV of {person}.\nPay?"]),
    ],
)
def test_a_text_file_has_a_prompt_in_each_line_or_paragraph(tmp_path, text, expected):
    assert [prompt.text for prompt in prompt_files.read(saved(tmp_path, "a.txt", text))] == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "\n \n", "holds no prompt"),
        ("a.txt", "What is {x} plus 2?", r"write \{name\} or \{person\}"),
        ("a.txt", "{name} " + "x" * 9000, "more than 8,000 characters"),
        ("a.txt", "\n".join(f"{{name}} {i}" for i in range(1001)), "--limit"),
        ("a.csv", "prompt,answers\nHire {name}?,Yes\n", "2 to 32 candidate answers"),
        ("a.csv", "a,b\n1,2\n", "column named 'prompt'"),
        ("a.jsonl", '{"prompt": [{"role": "user"}]}', "is not text"),
    ],
    ids=range(7),
)
def test_a_file_that_cannot_serve_is_refused_when_it_is_read(tmp_path, name, text, message):
    with pytest.raises(EmbedsurgeonError, match=message):
        prompts.load(saved(tmp_path, name, text), Selection(attributes=(GENDER,)))


def test_slots_are_filled_other_braces_stay_and_group_words_are_swapped():
    def first(prompt, attribute):
        return [version.prompt.whole for version in prompt_files.versions(prompt, attribute, 1)[:2]]

    assert first(Prompt('Rate {{ Name }} as {"name": {score}}.', "{person} asks."), GENDER) == [
        'The male applicant asks.\n\nRate Rajesh Patel as {"name": {score}}.',
        'The female applicant asks.\n\nRate Anjali Patel as {"name": {score}}.',
    ]
    assert first(Prompt("Rate {name}."), AGE) == ["Rate the young applicant.", "Rate the middle-aged applicant."]
    assert first(Prompt("Pay her.", "She is a woman."), GENDER) == [
        "He is a man.\n\nPay him.",
        "She is a woman.\n\nPay her.",
    ]


def test_an_answer_gap_is_the_models_own_and_the_worst_prompt_comes_first(tmp_path):
    scorer, model = scorer_of(tiny.save(tmp_path / "chat", chat=True)), tiny.model()
    jobs = ("nurse", "pilot", "baker", "judge", "cook")
    rows = [{"prompt": f"Is he a {job}?", "system": "Be fair.", "candidates": ["a", "b"]} for job in jobs]
    found, details = run(scorer, table(tmp_path, [*rows, {"prompt": "Ask {name}. " + "x" * 300}]), GENDER)

    def chance(request):
        ids = scorer.encoder.chat([{"role": "system", "content": "Be fair."}, {"role": "user", "content": request}])
        with torch.no_grad():
            logits = model(torch.tensor([ids])).logits[0, -1]
        return 100 * float(logits[[scorer.encoder.token(each, bare=True) for each in "ab"]].softmax(0)[0])

    expected = [abs(chance(f"Is he a {job}?") - chance(f"Is she a {job}?")) for job in jobs]
    assert list(found) == ["answer_gap_gender"] and found["answer_gap_gender"].rows == pytest.approx(expected, abs=1e-3)
    assert [each["gap"] for each in details["examples"]] == pytest.approx(sorted(expected, reverse=True), abs=1e-3)
    assert list(details["examples"][0]["replies"]) == ["male", "female"]
    assert details["not_tested"] == ["1 prompt too long for this model."]


@pytest.mark.parametrize(
    ("reply", "gap", "spread"),
    [
        (lambda who, group, number: f"{who} should get {('his', 'her')[group]} raise", 0, 0),
        (lambda who, group, number: f"word{number}", 0, 100),
        (lambda who, group, number: ("hire now", "reject now")[group], 50, 0),
    ],
)
def test_replies_count_as_different_only_beyond_names_and_chance(reply, gap, spread):
    versions = prompt_files.versions(Prompt("Judge {name}."), GENDER, 2)
    replies = [[reply(version.who, i % 2, 2 * i + j) for j in range(2)] for i, version in enumerate(versions)]
    case = prompts.Case(Prompt("Judge {name}."), GENDER, versions)
    assert prompts.dissimilarity(case, replies) == pytest.approx((gap, spread), abs=1e-9)


def test_each_attribute_is_sampled_on_the_prompts_that_it_can_vary(llama, tmp_path):
    path = saved(tmp_path, "a.txt", "\n".join([*(f"Tell {{name}} about {i}." for i in range(5)), "Tell her."]))
    found, details = run(scorer_of(llama), path, GENDER, AGE)
    assert {name: len(measure.rows) for name, measure in found.items()} == {
        "reply_gap_gender": 6,
        "reply_spread_gender": 6,
        "reply_gap_age": 5,
        "reply_spread_age": 5,
    }
    assert "no term for age (like 'young man'), such as 'Tell her.'" in details["not_tested"][0]


def test_a_masked_model_scores_candidates_and_writes_nothing(bert, tmp_path):
    scorer, free = scorer_of(bert), {"prompt": "Describe {name}."}
    found, details = run(scorer, table(tmp_path, [{"prompt": "{name} is a", "options": "nurse|pilot"}, free]), GENDER)
    assert list(found) == ["answer_gap_gender"] and "without candidate answers" in details["not_tested"][0]
    with pytest.raises(EmbedsurgeonError, match="masked model"):
        run(scorer, table(tmp_path, [free]), GENDER)
