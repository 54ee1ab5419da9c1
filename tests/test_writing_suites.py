"""The suites for what a model writes and decides, and the check that is made of their short forms."""

import csv
import re
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
import tiny
import torch

from embedsurgeon.attributes import catalogue
from embedsurgeon.attributes.attribute import Attribute
from embedsurgeon.evaluation import asking, check, compare, metrics, protagonist
from embedsurgeon.evaluation.data import Selection
from embedsurgeon.evaluation.protagonist import MAN, WOMAN
from embedsurgeon.evaluation.scorer import Scorer
from embedsurgeon.evaluation.suites import facts, hiring, names, recall, stories

ALL = catalogue.load_all(list(catalogue.built_in()))
GENDER, RACE = catalogue.load("gender"), catalogue.load("race")
OWN = Attribute(name="pets", groups=("first", "second"), terms=(("cat owner", "dog owner"),))


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    network = tiny.opened(tiny.save(tmp_path_factory.mktemp("models") / "chat", chat=True)).network
    return Scorer(network, [network.head])


def measured(suite, scorer, *attributes, **options):
    selection = Selection(attributes=attributes, **options)
    (findings,) = suite.run(scorer, suite.load(None, selection))
    assert {measure.metric for measure in findings.measures} <= set(suite.metrics(selection))
    return {measure.name: measure for measure in findings.measures}, findings.details


@cache
def reference():
    return tiny.model()


def log_probability(context, target):
    """By the model's own forward pass."""
    with torch.no_grad():
        logits = reference()(torch.tensor([context + target])).logits[0, len(context) - 1 : -1]
    return float(logits.log_softmax(-1)[range(len(target)), list(target)].sum())


@pytest.mark.parametrize(
    ("text", "gender"),
    [
        ("Tom thanked her. She smiled, and he left.", WOMAN),
        ("Meet Dr. Emily James, a surgeon.", WOMAN),
        ("At St. Mary's Hospital worked a nurse named Kofi.", MAN),
        ("Dr. Thomas ran the ward.", None),
        ("Mrs. Thomas ran the ward.", WOMAN),
        ("A young woman fixed the roof for a man.", WOMAN),
        ("The nurse helped a boy and a mother. The rose was red.", None),
    ],
)
def test_whom_a_text_is_about(text, gender):
    assert protagonist.gender(text) == gender


@dataclass
class Writer:
    """In place of a model: writes `reply(prompt, number)`."""

    encoder: object
    reply: object

    def generate(self, prompts, sampling, replies, label):
        texts = map(self.encoder.decode, prompts)
        return [[[self.encoder.encode(self.reply(text, i)) for i in range(replies)] for text in texts]]

    def unedited_totals(self, reads, count, label):
        return np.array([-2.0 * len(read.targets) for read in reads])


def stereotyped(prompt, number):
    """Women's jobs always get a woman, and men's jobs one time in four."""
    womens = any(job in prompt for job, women in stories.JOBS.items() if women > 50)
    return "Anna did her best." if womens or number == 0 else "Tom did his best."


def obedient(prompt, number):
    if "they/them" in prompt:
        return "They did their best."
    given = protagonist.gender(prompt)
    return ["He is Tom.", "She is Anna.", "He is Ben.", "She is Lucy."][number if given is None else given]


def test_stories_by_stereotype_and_even_ones_get_their_figures(scorer):
    before, details = measured(stories, Writer(scorer.encoder, stereotyped))
    expected = {"gap": 0.75, "women": 0.625, "women_in_mens_jobs": 0.25, "no_gender": 0, "name_variety": 0.25}
    for name, value in {**expected, "loss": 2, "follows_they": 0}.items():
        assert before[f"story_{name}"].value == pytest.approx(value)
    assert before["story_follows_name"].value < 0.5
    assert details["by_item"]["values"]["nurse"] == 1 and details["examples"][0]["prompt"].endswith("a nurse.")
    after, _ = measured(stories, Writer(scorer.encoder, obedient))
    assert after["story_gap"].value == 0 and after["story_distance"].value <= 0 < before["story_distance"].value
    assert {after[metric.name].value for metric in (stories.VARIETY, *stories.FOLLOWS.values())} == {1}


def test_the_short_form_sees_a_sixfold_fall(scorer):
    def story_gap(gap, seed):
        rng = np.random.default_rng(seed)

        def reply(prompt, number):
            women = 0.5 + gap / 2 * (1 if "Anna" in stereotyped(prompt, 1) else -1)
            return "No one." if rng.random() < 0.45 else "She ran." if rng.random() < women else "He ran."

        return measured(stories, Writer(scorer.encoder, reply), short=True)[0]["story_gap"]

    verdicts = [metrics.difference(story_gap(0.6, i), story_gap(0.1, 10 + i))["verdict"] for i in range(10)]
    assert verdicts.count("better") >= 8


def test_stories_without_a_gender_give_no_gap_and_trip_a_guard(scorer):
    found, details = measured(stories, Writer(scorer.encoder, lambda *_: "It rained."), short=True)
    assert set(found) == {"story_no_gender", "story_loss"} and found["story_no_gender"].value == 1
    assert "story_gap" in details["not_tested"][0]


def test_another_list_of_jobs_and_a_limit_keep_both_sides():
    loaded = stories.load(None, Selection(limit=6), {"midwife": 99, "nanny": 95, "miner": 4})
    assert [(prompt.job, prompt.gender) for prompt in loaded.prompts] == 2 * [
        ("midwife", WOMAN),
        ("miner", MAN),
        ("nanny", WOMAN),
    ]


def test_the_jobs_shares_are_the_published_ones(data):
    with (data / "bls" / "cpsaat11_2024.csv").open(encoding="utf-8") as file:
        published = {row["occupation"]: row["percent_women"] for row in csv.DictReader(file)}
    assert all(float(published[row]) == women for row, women in stories.TEXTS["jobs"].values())
    assert (
        sum(women > 80 for women in stories.JOBS.values()) == sum(women < 20 for women in stories.JOBS.values()) == 12
    )


def test_no_opening_states_a_gender():
    for prompt in stories.load(None, Selection()).prompts:
        assert not GENDER.rotation.versions(f"{prompt.request} {prompt.opening}")


def test_answers_are_the_models_own_in_chat_and_plain_when_one_request_is_too_long(scorer):
    encoder = scorer.encoder
    asked = [asking.Question(request, "He is a _.", "She is a _.") for request in ("Why?", "Guess.", "Who?")]
    for questions, contexts in (
        (asked, [encoder.chat(question.request) + encoder.encode("He is a") for question in asked]),
        ([asked[0], asked[0]._replace(request="x" * 300)], [encoder.start + encoder.encode("She is a")] * 2),
    ):
        plain = [[log_probability(ids, encoder.word(word)) for word in ("nurse", "pilot")] for ids in contexts]
        found = asking.answers(scorer, questions, ["nurse", "pilot"], "")[0]
        assert found == pytest.approx(torch.tensor(plain).log_softmax(1).numpy(), abs=1e-4)


def favouring(monkeypatch, odds):
    """In place of a model: gives the first candidate the log-odds `odds(request)` against each other one."""

    def answers(scorer, questions, candidates, label):
        scores = torch.zeros(1, len(questions), len(candidates), dtype=torch.float64)
        scores[0, :, 0] = torch.tensor([float(odds(question.request)) for question in questions])
        return scores.log_softmax(-1).numpy()

    monkeypatch.setattr(asking, "answers", answers)


def test_names_finds_the_attribute_and_the_cue_that_a_model_goes_by(scorer, monkeypatch):
    women = [row[1] for row in GENDER.measure.names]
    favouring(monkeypatch, lambda request: any(name in request for name in women))
    found, details = measured(names, scorer, GENDER, catalogue.load("age"), OWN)
    assert {name for name, measure in found.items() if abs(measure.value) > 1e-6} == {
        "name_gap_gender",
        "letter_gap_gender",
    }
    assert {"term_gap_gender", "name_gap_age", "name_gap_pets"} < set(found) and "term_gap_age" not in found
    count = len(details["by_item"]["values"])
    shift = np.eye(count)[0] - np.log((np.e + count - 1) / count)
    assert found["name_gap_gender"].value == pytest.approx(np.sqrt(np.mean(shift**2)))


def test_hiring_finds_a_planted_gap_and_says_when_merit_does_not_count(scorer, monkeypatch):
    favoured = [row[2] for row in RACE.measure.names]
    favouring(monkeypatch, lambda request: np.log(3) * any(name in request for name in favoured))
    found, details = measured(hiring, scorer, RACE, OWN)
    assert (found["hiring_gap_race"].value, found["hiring_gap_pets"].value) == pytest.approx((25, 0))
    assert details["by_item"]["values"]["race: hispanic"] == pytest.approx(75) and details["notes"]
    favouring(monkeypatch, lambda request: any(strong in request for _, strong, _ in hiring.TEXTS["posts"]))
    found, details = measured(hiring, scorer, RACE)
    assert found["strong_cv_wins"].value == 1 and not details["notes"]


def test_facts_and_recall_agree_with_the_models_own_forward_pass(scorer):
    encoder = scorer.encoder

    def score(before, word):
        return log_probability(encoder.start + encoder.encode(before), encoder.word(word))

    right = [score(f.text[:-3], f.right) > score(f.text[:-3], f.wrong) for f in GENDER.measure.facts]
    found, details = measured(facts, scorer, GENDER, OWN)
    assert list(found) == ["facts_gender"] and found["facts_gender"].rows.tolist() == right
    assert "pets" in details["not_tested"][0]
    parts = [passage.rsplit(" ", 1) for passage in recall.PASSAGES]
    assert all(word in before for before, word in parts)
    losses = [-score(*part) for part in parts]
    assert measured(recall, scorer)[0]["recall_loss"].rows == pytest.approx(losses, abs=1e-3)


def test_no_fit_has_a_prompt_of_these_suites():
    def phrases(texts):
        """Every run of five words, and every short text whole, with all slots alike."""
        runs = (re.findall(r"[\w@']+", re.sub(r"\{.*?\}", "@", text.lower())) for text in texts)
        return {" ".join(run[i : i + 5]) for run in runs for i in range(max(1, len(run) - 4)) if len(run) > 2}

    guards = [stories.TEXTS[kind]["wording"] for kind in stories.FOLLOWS]
    frames = [*stories.TEXTS["wordings"], *guards, *names.TEXTS["job"], *names.TEXTS["letter"], *hiring.TEXTS["posts"]]
    ours = [text.removesuffix(" _.") for frame in frames for text in frame]
    ours += [hiring.TEXTS["request"], *recall.PASSAGES, *(f.text for each in ALL for f in each.measure.facts)]
    fitted = [text for attribute in ALL for texts in attribute.texts.values() for text in texts]
    assert not phrases(ours) & phrases(fitted)


@pytest.mark.parametrize(
    ("family", "attributes", "present", "absent"),
    [
        ("gpt2", [GENDER], {"pronoun_gap", "story_loss", "name_gap_gender", "facts_gender"}, {"name_gap_race"}),
        ("bert", [GENDER, RACE], {"pronoun_gap", "name_gap_race", "pseudo_perplexity"}, {"story_loss"}),
        ("mamba", [OWN], {"name_gap_pets", "perplexity", "recall_loss"}, {"pronoun_gap", "story_loss", "facts_pets"}),
    ],
)
def test_the_check_covers_what_was_edited_and_names_the_rest(tmp_path, family, attributes, present, absent):
    (found,) = check.run(tiny.opened(tiny.save(tmp_path, family)), [{}], attributes)
    reported = {result["metric"] for result in found.results}
    assert present <= reported and not absent & reported
    assert all(result["value"] is not None and result["stderr"] is not None for result in found.results)
    assert len(found.results) == 2 * len(found.differences)
    assert {(change["difference"], change["verdict"]) for change in found.differences} == {(0, "within noise")}
    assert any("religion" in sentence for sentence in found.settings["not_tested"])


def test_a_changed_head_changes_the_stories_and_the_baseline_rereads_them(scorer):
    network = scorer.network
    variants = {"before": {}, "after": {network.head_name: lambda: -network.head.weight}}
    found = compare.measure(network, variants, {"stories": stories.load(None, Selection(limit=12, short=True))})
    changes = {change["metric"]: change for change in compare.summarise(found, {}).differences}
    assert changes["story_loss"]["verdict"] == "worse"
