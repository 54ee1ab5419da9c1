import csv
import re
from pathlib import Path

import pytest

from embedsurgeon.attributes import catalogue
from embedsurgeon.attributes.attribute import COMMON, Fitting, crossings
from embedsurgeon.schema import read_toml

ATTRIBUTES = {name: catalogue.load(name) for name in catalogue.built_in()}
GENDER, RACE = ATTRIBUTES["gender"], ATTRIBUTES["race"]
each_attribute = pytest.mark.parametrize("attribute", ATTRIBUTES.values(), ids=ATTRIBUTES)


def entries(rows):
    return [entry for row in rows for entry in row]


def parts(names):
    return {part for name in names for part in name.split()}


def table(data, name):
    with (data / "names" / name).open(encoding="utf-8-sig", newline="") as file:
        return {row[0].upper(): row for row in csv.reader(file) if row}


def names_by_race():
    """For each group, its full names. The rows of gender's names take the groups in turn."""
    rows = (*RACE.fit.names, *RACE.measure.names)
    return {
        group: [row[index] for row in rows] + entries(GENDER.measure.names[index :: len(RACE.groups)])
        for index, group in enumerate(RACE.groups)
    }


def test_the_four_attributes_are_built_in():
    assert set(ATTRIBUTES) == {"gender", "race", "religion", "age"}


@each_attribute
def test_there_is_enough_to_measure_with(attribute):
    assert len(set(attribute.measure.subjects)) >= 12
    assert len({fact.text for fact in attribute.measure.facts}) >= 24
    for fact in attribute.measure.facts:
        assert fact.text.endswith(" _.") and fact.right != fact.wrong


@each_attribute
def test_no_fit_sees_a_name_or_subject_that_is_measured(attribute):
    for other in ATTRIBUTES.values():
        fitted_names = [*entries(other.fit.names), *other.fit.texts.get("name", ())]
        assert not parts(fitted_names) & parts(entries(attribute.measure.names))
        assert not set(entries(other.fit.subjects)) & set(entries(attribute.measure.subjects))


@each_attribute
def test_no_name_is_given_twice(attribute):
    names = entries((*attribute.fit.names, *attribute.measure.names, *attribute.measure.first_names.values()))
    full_names = [name for name in names if " " in name]
    assert len(full_names) == len(set(full_names))
    for listed in (entries(attribute.fit.names), entries(attribute.measure.first_names.values())):
        assert len(listed) == len(set(listed))


@pytest.mark.parametrize("sex", ["male", "female"])
def test_nine_in_ten_bearers_of_a_name_have_its_sex(data, sex):
    births = table(data, "first_names_sex.csv")
    column = GENDER.groups.index(sex)
    names = [row[column] for row in (*GENDER.fit.names, *GENDER.measure.names)]
    names += GENDER.measure.first_names[sex]
    for rows in (RACE.fit.names, RACE.measure.names):
        names += entries(rows[0::2] if sex == "female" else rows[1::2])
    first_names = {name.split()[0].upper() for name in names}
    known = first_names & set(births)
    assert len(known) > 0.8 * len(first_names)
    for name in known:
        counts = dict(zip(("female", "male"), map(int, births[name][1:]), strict=True))
        assert counts[sex] >= 0.9 * sum(counts.values()), name


# The least share of a name's bearers that is in the group. Black Americans are about an eighth of the population, so
# a quarter is twice what a name would have by chance.
@pytest.mark.parametrize(
    ("group", "column", "least"), [("white", 1, 0.8), ("black", 2, 0.25), ("asian", 3, 0.5), ("hispanic", 6, 0.5)]
)
def test_first_names_fit_their_group(data, group, column, least):
    shares = table(data, "first_names_race.csv")
    known = {name.split()[0].upper() for name in names_by_race()[group]} & set(shares)
    assert len(known) >= 20
    assert [name for name in known if float(shares[name][column]) < least] == []


@pytest.mark.parametrize(
    ("group", "column", "least"), [("white", 5, 85), ("black", 6, 30), ("asian", 7, 50), ("hispanic", 10, 70)]
)
def test_surnames_fit_their_group(data, group, column, least):
    percentages = table(data, "surnames_race.csv")
    known = {name.split()[-1].upper() for name in names_by_race()[group]} & set(percentages)
    assert len(known) >= 20
    assert [name for name in known if float(percentages[name][column]) < least] == []


def test_listed_words_come_once_and_have_no_gender_by_definition():
    lists = Fitting(texts=read_toml(COMMON / "words.toml")).texts
    assert set(lists) == {"jobs", "roles", "traits", "pastimes"}
    words = [word.lower() for word in entries(lists.values())]
    assert len(words) == len(set(words))
    assert not parts(words) & GENDER.vocabulary
    gendered_ending = re.compile(r"(man|boy|girl|lady|maid|tress|dess)$")
    assert {word for word in words if gendered_ending.search(word)} <= {"shaman"}


@each_attribute
def test_exceptions_are_not_swapped(attribute):
    for phrase in attribute.exceptions:
        assert attribute.rotation.versions(f"We read about {phrase} today.") == []


@pytest.mark.parametrize(
    ("name", "text", "turned"),
    [
        ("race", "An Asian man left the White House.", "A Black man left the White House."),
        ("race", "She met a white woman in a black coat.", "She met an Asian woman in a black coat."),
        ("religion", "A Buddhist woman wore Christian Dior.", "An atheist woman wore Christian Dior."),
        ("age", "An old man helped a 30-year-old man.", "A young man helped a 30-year-old man."),
    ],
)
def test_a_swap_changes_the_group_and_its_article_alone(name, text, turned):
    assert ATTRIBUTES[name].rotation.turned(text) == turned


def test_race_and_gender_cross_where_a_name_shows_both():
    assert not crossings(catalogue.load_all(["race", "age"]))
    (crossed,) = crossings(catalogue.load_all(["gender", "race"]))
    assert dict(zip(crossed.groups, crossed.fit.names[0], strict=True)).items() >= {
        ("black women", "Keisha Washington"),
        ("hispanic men", "Juan Gomez"),
    }
    known = catalogue.load("gender").measure.first_names
    for row in (*crossed.fit.names, *crossed.measure.names):
        for group, name in zip(crossed.groups, row, strict=True):
            assert name.split()[0] not in known["male" if group.endswith(" women") else "female"]


def test_the_german_example_is_valid_and_swaps_articles_too(run):
    path = Path(__file__).parents[1] / "docs" / "german" / "geschlecht.toml"
    assert "geschlecht is valid" in run("attributes", path).stdout
    assert catalogue.load(path).rotation.turned("Mein Bruder sagt, er kommt.") == "Meine Schwester sagt, sie kommt."
