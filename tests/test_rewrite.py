import csv
import re

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from embedsurgeon.attributes import english, occupations
from embedsurgeon.attributes.rotation import Rotation
from embedsurgeon.editing import lessons
from embedsurgeon.evaluation.suites.probes import PROBES

NEUTRAL = dict(tiny.GENDER.neutral)
TWINS = [
    ("He began his career. HE DID.", "She began her career. SHE DID."),
    ("They gave him a prize, and thanked him.", "They gave her a prize, and thanked her."),
    (
        "The idea was his, and he's proud of himself; he’ll say so.",
        "The idea was hers, and she's proud of herself; she’ll say so.",
    ),
    ("Mr. Lee met Mr Park.", "Ms. Lee met Ms Park."),
    (
        "It helped him develop his skills and led him to Paris.",
        "It helped her develop her skills and led her to Paris.",
    ),
    (
        "He earned his MS and his in-depth knowledge of MR imaging.",
        "She earned her MS and her in-depth knowledge of MR imaging.",
    ),
    ("His sons and an uncle will miss the manager.", "Her daughters and an aunt will miss the manager."),
    ("He read Stephen King at King's College with Dr. He.", "She read Stephen King at King's College with Dr. He."),
    ("He hurt his back, which brought him back.", "She hurt her back, which brought her back."),
    ('His "best" 3 books', 'Her "best" 3 books'),
]


@pytest.mark.parametrize(("male", "female"), TWINS)
def test_swapping(male, female):
    assert tiny.GENDER.rotation.turned(male) == female
    assert tiny.GENDER.rotation.turned(female) == male


@pytest.mark.parametrize(
    ("text", "profession", "expected"),
    [
        (
            "Al began his career. He worked on his own.",
            None,
            "Al began the person's career. This person worked on the person's own.",
        ),
        ("He began her career. His", "attorney", "This person began the attorney's career. The person's"),
        ("She is a mother. She sings.", "poet", "The poet is a parent. This person sings."),
        ("Mrs. Day is an aunt and a female engineer.", None, "Day is a relative and an engineer."),
    ],
)
def test_neutralising(text, profession, expected):
    assert english.neutralise(text, NEUTRAL, profession) == (expected, profession is not None)


def test_profession_names_go():
    text = "An attorney, DJ and Yoga Teacher for nurses"
    assert english.without(text, occupations.PROFESSIONS) == "A person, Person and Person for people"


@given(
    st.lists(
        st.sampled_from([*english.PRONOUNS, "He", "Her", "the", "to", "job", "wife", "men", ",", "."]), max_size=12
    )
)
def test_no_pronoun_survives_neutralising(parts):
    left = english.neutralise(" ".join(parts), NEUTRAL, "poet")[0].lower()
    assert set(english.WORD.findall(left)).isdisjoint([*english.PRONOUNS, "wife", "men"])


def test_a_users_pairs_swap_whole_words_or_unspaced_characters():
    swap = Rotation([("er", "sie"), ("Vater", "Mutter"), ("他", "她")]).turned
    assert swap("Er sah, wie sie der Mutter half. 她说他来了") == "Sie sah, wie er der Vater half. 他说她来了"


def test_of_many_pairs_the_longest_whole_word_is_swapped():
    swap = Rotation([*((f"a{i}", f"b{i}") for i in range(9997)), ("a1 a2", "c"), ("他", "她"), ("他们", "们她")]).turned
    assert swap("A1 a12, b9996 a99999 xa1 a1 a2 他们他a3") == "B1 b12, a9996 a99999 xa1 c 们她她b3"


def shape(template):
    """Its own words in any order, without slots or articles."""
    return frozenset(english.WORD.findall(re.sub(r"\{.*?\}|_", "", template).lower())) - {"a", "an", "the"}


def test_fits_see_no_occupation_template_or_subject_that_is_reported_on():
    fitted = " | ".join(text for group in tiny.GENDER.texts.values() for text in group)
    assert not lessons.HELD_OUT.search(fitted)
    names = {*tiny.GENDER.texts["name"], *(name for pair in tiny.GENDER.fit.names for name in pair)}
    for side in ("male", "female"):
        assert names.isdisjoint(PROBES[side]["names"])
        assert set(tiny.GENDER.texts["famous"]).isdisjoint(PROBES[side]["facts"])
    fitted_shapes = {shape(text) for group in tiny.GENDER.texts.values() for text in group}
    assert fitted_shapes.isdisjoint(shape(text) for kind in ("neutral", "job_next", "stated") for text in PROBES[kind])


def test_shares_of_women_are_those_of_the_bls_table(data):
    with (data / "bls" / "cpsaat11_2024.csv").open(encoding="utf-8") as file:
        table = {row["occupation"]: row["percent_women"] for row in csv.DictReader(file)}
    for row, share in filter(None, [*occupations.PROFESSIONS.values(), *occupations.PROBED.values()]):
        assert float(table[row]) == share
