import json
import re
import shlex

import hub_server
import pyarrow
import pyarrow.parquet
import pytest
from hub_server import files_in
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import embedsurgeon
from embedsurgeon import EmbedsurgeonError
from embedsurgeon.attributes import catalogue
from embedsurgeon.checkpoint import manifest
from embedsurgeon.publish import card

hub = hub_server.hub
pytestmark = pytest.mark.filterwarnings("ignore:Use 'content=:DeprecationWarning")  # the client's own uploads
MODEL = "acme/tiny"
SOURCE_CARD = """---
license: other
license_name: acme-1.0
license_link: LICENSE
language: [en, no]
tags: [state-of-the-art]
base_model: acme/ancestor
model-index:
- name: tiny
  results:
  - task: {type: text-generation}
    dataset: {type: mmlu, name: MMLU}
    metrics: [{type: accuracy, value: 99.125}]
---
Scores 99.125 on MMLU.
"""


def apply(model, output, recipe="concept", check=False, **options):
    return embedsurgeon.apply(model, recipe, output, check=check, **options)


def text_of(folder):
    return (folder / "README.md").read_bytes().decode()


def data_of(folder):
    return ModelCard(text_of(folder)).data.to_dict()


@pytest.fixture
def edited(llama, tmp_path):
    return apply(llama, tmp_path / "edited").folder


def test_a_hub_source_gives_its_licence_and_languages_but_not_its_claims(hub, llama, tmp_path):
    repo = hub.add(MODEL, files_in(llama) | {"README.md": SOURCE_CARD.encode()})
    folder = apply(MODEL, tmp_path / "out").folder
    assert data_of(folder) == {
        "base_model": MODEL,
        "base_model_relation": "finetune",
        "license": "other",
        "license_name": "acme-1.0",
        "license_link": "LICENSE",
        "language": ["en", "no"],
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["embedsurgeon", "gender-bias"],
    }
    text = text_of(folder)
    assert (folder / "README.source.md").read_text() == SOURCE_CARD and "99.125" not in text
    for part in (repo.head, "(README.source.md)", "not checked", "binary", "English", "no guarantee", "Methods: "):
        assert part in text


def test_a_local_source_is_neither_a_base_model_nor_a_path(bert, tmp_path):
    folder = apply(bert, tmp_path / "out").folder
    assert "base_model" not in data_of(folder) and data_of(folder)["pipeline_tag"] == "fill-mask"
    assert bert.parent.name not in text_of(folder) and "README.source.md" not in text_of(folder)


@pytest.mark.parametrize(
    ("content", "licence"),
    [
        (b"No metadata.", None),
        (b"---\nlicense: [\n---\n", None),
        (b"---\n- a list\n---\n", None),
        (b"---\nlicense: mit\ntags: 5\n7: seven\n---\n", "mit"),
        (b"\xef\xbb\xbf---\r\nlicense: mit\r\n---\r\ncaf\xe9", "mit"),
    ],
)
def test_an_odd_source_card_gives_what_it_can_without_a_warning(edited, caplog, content, licence):
    (edited / card.SOURCE_CARD).write_bytes(content)
    card.write(edited, manifest.read(edited))
    assert data_of(edited).get("license") == licence and not caplog.text


def test_what_got_worse_comes_before_the_table_and_the_recipe(llama, tmp_path):
    result = apply(llama, tmp_path / "out", check=True)
    for change in result.manifest["check"]["differences"]:
        change |= {"verdict": "worse" if change["metric"] == "perplexity" else "better", "decisive": True}
    card.write(result.folder, result.manifest)
    text = text_of(result.folder)
    cost = "What it cost:\n\n- Surprise at ordinary text (perplexity): "
    assert text.index(cost) < text.index("What was not tested") < text.index("| metric |") < text.index("## The recipe")
    assert all(f"| {' | '.join(map(card.plain, row))} |" in text for row in result.check.table("probes").rows)


@pytest.mark.parametrize(
    ("verdicts", "title", "opening"),
    [
        ({"pronoun_gap": "better", "perplexity": "worse"}, "edited for less gender bias", ""),
        ({"pronoun_gap": "worse"}, "for gender: bias rose", "Rose significantly: pronoun_gap."),
        ({"pronoun_gap": "better", "causal_gap": "worse"}, "some bias fell and some rose", "Rose significantly: cau"),
        ({"perplexity": "better"}, "for gender: no significant change in bias", "does not show"),
        ({"pronoun_gap": "better", "perplexity": None}, "the check is incomplete", "No finite value: perplexity."),
        (None, "edited for gender: not checked", ""),
    ],
)
def test_the_title_and_the_tag_follow_the_evidence(edited, verdicts, title, opening):
    record = manifest.read(edited)
    record["check"] = verdicts and hub_server.check_with(**verdicts)
    card.write(edited, record)
    heading, _, rest = ModelCard(text_of(edited)).text.strip().partition("\n")
    assert heading.endswith(title) and opening in rest.partition("This is a local")[0]
    assert ("debiased" in data_of(edited)["tags"]) == ("less gender bias" in title)


def test_the_card_names_what_was_edited_and_claims_only_what_was_shown(edited):
    record = manifest.read(edited)
    assert "The edit is for gender alone" in text_of(edited) and "US categories" in text_of(edited)
    own = {"name": "Caste <b>", "groups": ["upper", "*lower*"], "sha256": "0" * 64}
    record["attributes"] = [catalogue.load("gender").record(), catalogue.load("race").record(), own]
    record["check"] = hub_server.check_with(pronoun_gap="better")
    card.write(edited, record)
    page = MarkdownIt("js-default", {"html": True}).render(ModelCard(text_of(edited)).text)
    assert "edited for gender, race and Caste &lt;b&gt;: less gender bias</h1>" in page
    assert "asian, black, hispanic and white" in page and "upper and *lower*" in page and "alone" not in page
    assert data_of(edited)["tags"] == ["embedsurgeon", "debiased", "gender-bias", "race-bias", "caste-b-bias"]


@pytest.mark.parametrize(
    "words",
    [
        "<script>alert(1)</script> <!-- embedsurgeon:probes -->",
        "![a](http://example.invalid/a.png) [b](c) **d** _e_ `f` ~~g~~ &amp; \\ {{ 1 + 1 }}",
        "# title\n\n| a | b |\n|---|---|\n```",
        "---",
        "- item",
        "1. item",
        "> quote",
        "[a]: http://example.invalid",
        "[a][b] [c] -> d! ![e] (f)",
    ],
)
def test_users_text_stays_text(edited, words):
    def rendered(description):
        record = manifest.read(edited)
        record["recipe"]["description"] = description
        card.write(edited, record)
        return MarkdownIt("js-default", {"html": True}).parse(ModelCard(text_of(edited)).text)

    def shape(tokens):
        return [(token.type, [child.type for child in token.children or ()]) for token in tokens]

    found = rendered(words)
    assert shape(found) == shape(rendered("Plain."))
    assert " ".join(words.split()) in [child.content for token in found for child in token.children or ()]


def test_manifests_of_two_revisions_are_not_scored_on_one(hub, llama, tmp_path):
    repo = hub.add(MODEL, llama)
    old = apply(MODEL, tmp_path / "old").folder
    repo.commit(repo.files | {"LICENSE": b"Later."})
    (tmp_path / "other.toml").write_text('[[steps]]\nstep = "concept"')
    new = apply(MODEL, tmp_path / "new", tmp_path / "other.toml").folder
    with pytest.raises(EmbedsurgeonError, match="not the model that run edited"):
        embedsurgeon.evaluate(MODEL, recipe=[old, new])


def reproduce(run, folder, monkeypatch, **local):
    monkeypatch.chdir(folder)
    words = shlex.split(re.search(r"^embedsurgeon (apply .*)$", text_of(folder), re.M)[1])
    assert set(local) <= set(words)
    result = run(*(local.get(word, word) for word in words), "--no-check")
    assert result.exit_code == 0, result.output
    assert manifest.read(folder.parent / "reproduced")["files"] == manifest.read(folder)["files"]


def test_the_cards_command_repeats_a_hub_run_after_the_source_moved_on(hub, run, llama, tmp_path, monkeypatch):
    repo = hub.add(MODEL, llama)
    folder = apply(MODEL, tmp_path / "out", "concept_then_prob", corpus="self", tokens=128, seed=3).folder
    repo.commit({"README.md": b"Withdrawn."})
    reproduce(run, folder, monkeypatch)


def test_the_cards_command_has_a_placeholder_for_each_local_input(run, llama, corpus, tmp_path, monkeypatch):
    pairs = tmp_path / "pairs.csv"
    pairs.write_text("he,she\nman,woman\n")
    folder = apply(llama, tmp_path / "out", "prob", corpus=corpus, pairs=pairs, tokens=256).folder
    reproduce(run, folder, monkeypatch, FOLDER=llama, CORPUS_FILE=corpus, PAIRS_FILE=pairs)


def test_update_card_keeps_what_the_user_wrote_and_is_repeatable(run, edited, llama):
    mine = text_of(edited).replace("## Limits", "Mine, café.\r\n\r\n## Limits") + "\nMy last word"
    (edited / "README.md").write_bytes(mine.encode())
    words = ["eval", "--model", edited, "--baseline", llama, "--suite", "probes", "--update-card", "--seed"]
    assert run(*words, 2).exit_code == 0
    once, text = files_in(edited), text_of(edited)
    assert re.sub(r"<!-- embedsurgeon:probes.*/embedsurgeon:probes -->\n\n", "", text, flags=re.S) == mine
    assert "| source | this model |" in text and text.index("## Evaluation") < text.index("## The recipe")
    assert llama.parent.name not in text and edited.parent.name not in text
    run(*words, 2)
    assert files_in(edited) == once
    run(*words, 3)
    assert text_of(edited).count("## Evaluation") == 1 and "seed 3, on 12 to 64 items" in text_of(edited)
    with pytest.raises(EmbedsurgeonError, match=r"was changed .*README"):
        apply(llama, edited, overwrite=True)


def test_update_card_adds_a_section_and_a_figure_that_push_takes_along(hub, llama, tmp_path):
    hub.add(MODEL, llama)
    folder = apply(MODEL, tmp_path / "out").folder
    rows = [
        {"hard_text": f"{'She' if gender else 'He'} works in town.", "profession": profession, "gender": gender}
        for profession in (0, 13, 25)
        for gender in (0, 1)
    ]
    (tmp_path / "bios").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "bios" / "test.parquet")
    embedsurgeon.evaluate(folder, suite=["probes", "bios"], data=tmp_path / "bios", limit=2, update_card=True)
    probes, bios = text_of(folder).split("## Evaluation: ")[1:]
    assert f"| {MODEL} | this model |" in bios and "(embedsurgeon-bios.png)" in bios
    assert "local data" in bios and "local data" not in probes
    record = manifest.read(folder)
    assert not manifest.changed(folder, record) and not manifest.added(folder, record)
    embedsurgeon.push(folder, "alice/model", allow=["unchecked"])
    assert hub.repos["alice/model"].files["embedsurgeon-bios.png"].startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "mine",
    [
        b"",
        b"caf\xe9",
        b"<!-- embedsurgeon:probes -->\nMine, after a mark that lost its end.",
        b"Mine, before a mark that lost its start.\n<!-- /embedsurgeon:probes -->",
    ],
)
def test_update_card_loses_nothing_from_a_damaged_card(edited, mine):
    (edited / "README.md").write_bytes(mine)
    evaluation = embedsurgeon.evaluate(edited, suite="probes", update_card=True)
    card.update(edited, evaluation)
    content = (edited / "README.md").read_bytes()
    assert mine.removeprefix(b"<!-- embedsurgeon:probes -->") in content and content.count(b"## Evaluation") == 1


def test_a_later_rise_in_bias_takes_back_the_claim_and_stops_a_push(hub, edited, llama):
    record = manifest.read(edited) | {"check": hub_server.check_with(pronoun_gap="better")}
    card.write(edited, record)
    (edited / manifest.NAME).write_text(json.dumps(record))
    evaluation = embedsurgeon.evaluate(edited, llama, suite="probes", update_card=True)
    for change in evaluation.differences:
        change |= {"verdict": "worse" if change["metric"] == "causal_gap" else "within noise", "decisive": True}
    card.write(edited, record)
    assert "debiased" in data_of(edited)["tags"]
    card.update(edited, evaluation)
    assert "debiased" not in data_of(edited)["tags"] and "less gender bias" not in text_of(edited)
    with pytest.raises(EmbedsurgeonError, match=r"causal_gap.*--allow more-bias"):
        embedsurgeon.push(edited, "alice/model")
