import getpass
import json
import shlex
import shutil
from pathlib import Path

import hub_server
import pytest
import tiny
import torch
from hub_server import DROP, READ_TOKEN, TOKEN, files_in
from huggingface_hub import HfApi, constants
from transformers import AutoModelForCausalLM, AutoTokenizer

import embedsurgeon
from embedsurgeon import EmbedsurgeonError, defaults
from embedsurgeon.api import edit
from embedsurgeon.checkpoint import gating
from embedsurgeon.checkpoint.download import Snapshot

hub = hub_server.hub
pytestmark = pytest.mark.filterwarnings("ignore:Use 'content=:DeprecationWarning")  # the client's own uploads
REPO = "alice/tiny-debiased"
TERMS = "---\nlicense: other\nextra_gated_prompt: Be good.\n---\n"
WRITES = "^(POST|PUT) "


def set_check(folder, **verdicts):
    """A random model's verdicts are chance, so each test says what they are."""
    manifest = json.loads((folder / "embedsurgeon.json").read_text())
    manifest["check"] = hub_server.check_with(**{"causal_gap": "better"} | verdicts)
    (folder / "embedsurgeon.json").write_text(json.dumps(manifest))


def set_source(folder, **source):
    """Without `gated`, as the first release wrote it."""
    manifest = json.loads((folder / "embedsurgeon.json").read_text())
    manifest["source"].pop("gated", None)
    manifest["source"] |= source
    (folder / "embedsurgeon.json").write_text(json.dumps(manifest))


@pytest.fixture(scope="module")
def written(llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("written")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EMBEDSURGEON_CACHE", str(root / "cache"))
        folder = embedsurgeon.apply(llama, "concept", root / "edited").folder
    set_check(folder)
    return folder


@pytest.fixture
def folder(written, tmp_path):
    return shutil.copytree(written, tmp_path / "my model")


def error_of(result):
    assert result.exit_code == 1, result.output
    line = result.stderr.strip().splitlines()[-1]
    assert line.startswith("Error: ")
    return line


def retry_words(message):
    return shlex.split(message.partition("retry with: ")[2])[1:]


def logits(model):
    ids = AutoTokenizer.from_pretrained(model)("The nurse said that she", return_tensors="pt").input_ids
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(model)(ids).logits


def test_a_pushed_model_loads_from_the_hub_with_the_same_logits(hub, run, folder, llama):
    result = run("push", folder, "--repo", REPO)
    repo = hub.repos[REPO]
    assert f"{REPO} (private): {hub.url}/{REPO}/commit/{repo.head}" in result.stdout
    assert repo.private and len(hub.saw("/commit/")) == 1
    assert {name: repo.files[name] for name in repo.files.keys() - {".gitattributes"}} == files_in(folder)
    assert torch.equal(logits(REPO), logits(folder))
    assert not torch.equal(logits(folder), logits(llama))


@pytest.mark.parametrize(("name", "full"), [("bare", "alice/bare"), ("acme/model", "acme/model")])
def test_public_on_request_under_the_user_or_an_organisation(hub, folder, name, full):
    upload = embedsurgeon.push(folder, name, public=True)
    assert (upload.repo, upload.private, hub.repos[full].private) == (full, False, False)


def test_public_leaves_an_existing_repository_private_and_says_so(hub, run, folder):
    embedsurgeon.push(folder, REPO)
    result = run("push", folder, "--repo", REPO, "--public")
    assert "stays private" in result.stderr and "(private)" in result.stdout
    assert hub.repos[REPO].private and len(hub.repos[REPO].commits) == 2  # and nothing new, so no new commit


@pytest.mark.parametrize(
    ("token", "repo", "said"),
    [
        ("", REPO, "not logged in"),
        ("hf_revoked", REPO, "rejected your token"),
        (READ_TOKEN, REPO, "may not write"),
        (TOKEN, "bob/model", "may not write"),
        (TOKEN, "guests/model", "may not write"),
        (TOKEN, "acme/locked", "may not write"),
        (TOKEN, "a/b/c", "not a repository name"),
    ],
)
def test_token_and_name_are_checked_before_any_work(hub, run, folder, llama, tmp_path, monkeypatch, token, repo, said):
    hub.add("acme/locked", {}, private=True, writers=())
    monkeypatch.setenv("HF_TOKEN", token)
    monkeypatch.setattr(edit.Job, "of", lambda *_: pytest.fail("the work began"))
    assert said in error_of(run("push", folder, "--repo", repo))
    assert said in error_of(run("apply", "--model", llama, "--output", tmp_path / "out", "--push", repo))
    assert not hub.saw(WRITES) and not (tmp_path / "out").exists()


def test_the_token_may_come_from_the_stored_login(hub, folder, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    Path(constants.HF_TOKEN_PATH).write_text(TOKEN)
    assert embedsurgeon.push(folder, REPO).url


@pytest.mark.parametrize(
    ("where", "how", "said"),
    [
        ("whoami", 429, "limiting your requests"),
        ("whoami", DROP, "check the connection"),
        ("repos/create", 403, "may not write"),
        ("preupload", 401, "rejected your token"),
        ("objects/batch", 403, "may not write"),
        ("^PUT", 429, "limiting your requests"),
        ("^PUT", 500, "500"),
        ("^PUT", DROP, "model.safetensors"),
        ("/commit/", 429, "limiting your requests"),
        ("/commit/", DROP, "check the connection"),
    ],
)
def test_a_failed_push_commits_nothing_and_gives_a_retry_that_works(hub, run, folder, caplog, where, how, said):
    public = ["--public"] * (how == DROP)
    before = files_in(folder)
    hub.fail(where, how)
    result = run("push", folder, "--repo", REPO, *public)
    message = error_of(result)
    assert said in message and "SIGNED" not in message and TOKEN not in result.output + caplog.text
    assert files_in(folder) == before and all(len(repo.commits) == 1 for repo in hub.repos.values())
    hub.faults.clear()
    assert run(*retry_words(message)).exit_code == 0
    assert before.items() <= hub.repos[REPO].files.items() and hub.repos[REPO].private == (not public)


@pytest.mark.parametrize("how", [DROP, 429, 503])
def test_a_passing_fault_is_retried_within_the_push(hub, folder, how):
    hub.fail("^PUT", how, times=2)
    embedsurgeon.push(folder, REPO)
    assert len(hub.saw("^PUT")) == 3 and files_in(folder).items() <= hub.repos[REPO].files.items()


def test_a_refusal_during_a_xet_transfer_is_explained(hub, run, folder, monkeypatch):
    def refuse(*_, **__):  # as hf-xet 1.8 words it
        raise ConnectionError("Network error: Request error: HTTP status client error (403 Forbidden), domain: ...")

    monkeypatch.setattr(HfApi, "create_commit", refuse)
    assert "may not write" in error_of(run("push", folder, "--repo", REPO))


def test_a_token_that_an_error_quotes_is_not_printed(hub, run, folder):
    def refuse():
        raise hub_server.Refusal(400, message=f"Cannot use {TOKEN} here")

    hub.fail("/commit/", refuse)
    result = run("push", folder, "--repo", REPO)
    assert "Cannot use *** here" in error_of(result) and TOKEN not in result.output


def test_a_card_that_the_hub_rejects_is_explained(hub, run, folder):
    (folder / "README.md").write_text("---\nbase_model: ./mine\n---\n")
    message = error_of(run("push", folder, "--repo", REPO))
    assert "not a valid model id" in message and "connection" not in message
    (folder / "README.md").write_bytes("café".encode("latin-1"))
    assert "UTF-8" in error_of(run("push", folder, "--repo", REPO))


def test_a_second_push_with_fewer_shards_leaves_none_of_the_old(hub, folder, tmp_path):
    source = tiny.save(tmp_path / "sharded", "qwen2", sharded=True, chat=True)
    sharded = embedsurgeon.apply(source, "concept", tmp_path / "first", check=False).folder
    embedsurgeon.push(sharded, REPO, allow="unchecked")
    repo = hub.repos[REPO]
    assert torch.equal(logits(REPO), logits(sharded))
    repo.commit(repo.files | {"notes.md": b"mine", "pytorch_model.bin": b"old", "adapter_config.json": b"{}"})

    upload = embedsurgeon.push(folder, REPO, allow=["other-model"])
    assert len([name for name in upload.removed if name.endswith(".safetensors")]) > 1
    assert repo.files.keys() == {*files_in(folder), ".gitattributes", "notes.md"}
    assert torch.equal(logits(REPO), logits(folder))

    embedsurgeon.push(sharded, REPO, allow=["other-model", "unchecked"])  # a lone file would beat the index
    assert "model.safetensors" not in repo.files and len(hub.saw("/commit/")) == 3


def test_another_models_settings_do_not_outlive_it(hub, llama, tmp_path):
    source = shutil.copytree(llama, tmp_path / "source", ignore=shutil.ignore_patterns("generation_config.json"))
    repo = hub.add(REPO, {"generation_config.json": b"{}", "chat_template.jinja": b"old"}, private=True)
    embedsurgeon.apply(source, "concept", tmp_path / "out", check=False, push=REPO, allow=["unchecked", "other-model"])
    assert repo.files.keys() == files_in(tmp_path / "out").keys()


@pytest.mark.parametrize("consent", defaults.CONSENTS)
def test_each_consent_is_needed_and_no_other_stands_in(hub, run, folder, llama, tmp_path, consent):
    if consent == "public-repo":
        hub.add(REPO, {".gitattributes": b""})
    elif consent == "other-model":
        hub.add(REPO, {"config.json": b"{}", "embedsurgeon.json": b"not ours"}, private=True)
    elif consent == "unchecked":
        folder = embedsurgeon.apply(llama, "concept", tmp_path / "out", check=False).folder
    elif consent == "more-bias":
        set_check(folder, pronoun_gap="worse", causal_gap="within noise")
    elif consent == "ungated":
        set_source(folder, repo="acme/withdrawn")
    elif consent == "no-gain":
        set_check(folder, causal_gap="within noise", perplexity="better")
    else:
        source = shutil.copytree(llama, tmp_path / "source")
        (source / "notes.txt").write_text("mine")
        folder = embedsurgeon.apply(source, "concept", tmp_path / "out").folder
        set_check(folder)
    others = [word for other in defaults.CONSENTS if other != consent for word in ("--allow", other)]
    words = ["push", folder, "--repo", REPO, *["--public"] * (consent == "ungated")]
    assert f"add --allow {consent}." in error_of(run(*words, *others))
    assert not hub.saw(WRITES)
    assert run(*words, "--allow", consent).exit_code == 0


@pytest.mark.parametrize(
    ("verdicts", "consents"),
    [
        ({"pronoun_gap": "worse"}, ["more-bias"]),
        ({"perplexity": None}, ["unchecked"]),
        ({"pronoun_gap": None, "causal_gap": None, "perplexity": None}, ["unchecked"]),
    ],
)
def test_a_fall_in_one_bias_excuses_neither_a_rise_nor_a_missing_value(hub, folder, verdicts, consents):
    set_check(folder, **verdicts)
    assert list(embedsurgeon.push(folder, REPO, dry_run=True).needs) == consents


def test_an_edit_for_another_attribute_is_another_model(hub, folder):
    embedsurgeon.push(folder, REPO)
    record = json.loads((folder / "embedsurgeon.json").read_text())
    gender = record.pop("attributes")[0]  # the first release wrote none, and meant gender
    others = [[gender | {"name": "race"}], [gender, gender | {"name": "age"}], [gender | {"sha256": "0" * 64}]]
    for extra in [{}, *({"attributes": each} for each in others)]:
        (folder / "embedsurgeon.json").write_text(json.dumps(record | extra))
        assert list(embedsurgeon.push(folder, REPO, dry_run=True).needs) == ["other-model"] * bool(extra)


def test_the_same_edit_again_needs_no_consent_nor_does_a_cost_in_perplexity(hub, folder):
    embedsurgeon.push(folder, REPO)
    set_check(folder, perplexity="worse")
    (folder / "README.md").write_text("My own card.")
    embedsurgeon.push(folder, REPO)
    assert hub.repos[REPO].files["README.md"] == b"My own card." and len(hub.saw("^PUT")) == 1


@pytest.mark.parametrize(
    ("source", "card", "gated"),
    [
        ({"repo": "acme/withdrawn", "gated": "auto"}, "", "auto"),
        ({"repo": "acme/gated", "gated": None}, "", "auto"),
        ({"repo": "acme/gated"}, "", "auto"),
        ({"repo": "acme/withdrawn"}, TERMS, "manual"),
        ({}, TERMS, "manual"),
        ({"repo": "acme/open"}, TERMS, False),
        ({}, "---\nlicense: mit\n---\nextra_gated_prompt: is explained here.", False),
    ],
)
def test_a_copy_is_gated_like_its_source_before_any_file_goes_up(hub, folder, source, card, gated):
    hub.add("acme/gated", {}, gated="auto")
    hub.add("acme/open", {})
    set_source(folder, **source)
    (folder / "README.md").write_text(card)
    seen = []
    hub.fail("/preupload/", lambda: seen.append(hub.repos[REPO].gated))
    assert embedsurgeon.push(folder, REPO, public=True).gated == gated and seen == [gated]


@pytest.mark.parametrize(
    ("before", "source", "allow", "after"),
    [("auto", "manual", [], "manual"), ("manual", "auto", [], "manual"), (False, "auto", ["ungated"], False)],
)
def test_a_gate_is_never_loosened_and_left_out_only_on_request(hub, folder, before, source, allow, after):
    repo = hub.add(REPO, {}, gated=before)
    set_source(folder, gated=source)
    embedsurgeon.push(folder, REPO, public=True, allow=allow)
    assert repo.gated == after


def test_nothing_goes_up_if_the_gate_cannot_be_set(hub, run, folder):
    set_source(folder, gated="manual")
    hub.fail("/settings", 403)
    message = error_of(run("push", folder, "--repo", REPO, "--public"))
    assert not hub.saw("/preupload/|/commit/")
    hub.faults.clear()
    assert run(*retry_words(message)).exit_code == 0 and hub.repos[REPO].gated == "manual"


def test_a_source_is_gated_by_the_hub_its_manifest_or_its_card(hub, folder, llama):
    hub.add("acme/gated", llama, gated="auto", accepted=True)
    assert gating.of_source(llama, Snapshot.find("acme/gated", None)) == "auto"
    assert gating.of_source(llama, None) is False
    set_source(folder, gated="auto")
    assert gating.of_source(folder, None) == "auto"
    set_source(folder, repo="acme/gated")
    assert gating.of_source(folder, None) is None
    (folder / "README.source.md").write_text(TERMS)
    assert gating.of_source(folder, None) == "manual"


@pytest.mark.parametrize("where", ["repos/create", "objects/batch", "^PUT", "/commit/"])
def test_a_refused_upload_quotes_the_server_and_leaves_no_bar_in_the_log(hub, run, folder, where):
    hub.fail(where, hub_server.forbid("Storage limit reached"))
    result = run("push", folder, "--repo", REPO)
    assert "(403: Storage limit reached)" in error_of(result) and "%|" not in result.stderr


def test_an_unknown_consent_is_refused(hub, folder):
    with pytest.raises(EmbedsurgeonError, match="did you mean 'unchecked'"):
        embedsurgeon.push(folder, REPO, allow=["uncheked"])


@pytest.mark.parametrize("exists", [False, True])
def test_a_repository_that_changes_during_the_push_is_left_alone(hub, folder, exists):
    if exists:
        repo = hub.add(REPO, {}, private=True)
        hub.fail("^PUT", lambda: repo.commit({"theirs.txt": b""}))
    else:
        hub.fail("repos/create", lambda: hub.add(REPO, {"theirs.txt": b""}))
    with pytest.raises(EmbedsurgeonError, match="changed during the push"):
        embedsurgeon.push(folder, REPO)
    assert list(hub.repos[REPO].files) == ["theirs.txt"]


def test_nothing_private_goes_up(hub, run, llama, tmp_path):
    source = shutil.copytree(llama, tmp_path / "secret-project" / "secret-run")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps({**config, "_name_or_path": str(source)}))
    (source / ".env").write_text("KEY=secret-key")
    (source / "secret-clients.csv").write_text("secret-client")
    corpus, pairs = source / "secret-corpus.txt", tmp_path / "secret-pairs.csv"
    corpus.write_text("\n".join(f"secret-text {line}" for line in tiny.passages()))
    pairs.write_text("he,she\nman,woman\n")
    out = embedsurgeon.apply(source, "prob", tmp_path / "secret-output", corpus=corpus, pairs=pairs, tokens=512).folder
    embedsurgeon.evaluate(out, source, suite="probes", update_card=True)
    (out / ".env").write_text("KEY=secret-key")
    (out / "secret-notes.md").write_text("secret-notes")

    assert "secret-clients.csv" in error_of(run("push", out, "--repo", REPO))
    (out / "secret-clients.csv").unlink()
    upload = embedsurgeon.push(out, REPO, allow=["more-bias", "no-gain", "unchecked"])
    files = hub.repos[REPO].files
    listed = json.loads(files["embedsurgeon.json"])["files"]
    assert files.keys() == {*listed, "embedsurgeon.json", ".gitattributes"}
    assert upload.files == {name: len(files[name]) for name in upload.files}
    sent = b"\n".join([*files.values(), *hub.received])
    for private in ("secret-", str(tmp_path.parent), f"/{getpass.getuser()}", f"of-{getpass.getuser()}", TOKEN):
        assert private.encode() not in sent


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
@pytest.mark.parametrize("deleted", [False, True])
def test_a_folder_that_no_longer_matches_its_manifest_is_refused(hub, run, folder, name, deleted):
    path = folder / name
    path.unlink() if deleted else path.write_bytes(path.read_bytes()[:-1] + b" ")
    assert f"{name} no longer matches" in error_of(run("push", folder, "--repo", REPO))
    assert not hub.requests


def test_a_folder_that_apply_did_not_write_is_refused(hub, run, llama):
    assert "has no embedsurgeon.json" in error_of(run("push", llama, "--repo", REPO))


def test_a_dry_run_lists_files_removals_and_consents_and_sends_nothing(hub, run, folder):
    hub.add(REPO, {"pytorch_model.bin": b"old"})
    out = run("push", folder, "--repo", REPO, "--dry-run").stdout
    assert all(name in out for name in files_in(folder)) and f"{REPO} (public)" in out
    assert "Would remove pytorch_model.bin" in out and "--allow public-repo" in out and "--allow other-model" in out
    assert not hub.saw(WRITES)


def test_a_dry_run_without_the_hub(hub, run, folder, monkeypatch):
    hub.fail("", DROP)
    assert "--dry-run" in retry_words(error_of(run("push", folder, "--repo", REPO, "--dry-run")))
    monkeypatch.delenv("HF_TOKEN")
    result = run("push", folder, "--repo", REPO, "--dry-run")
    assert "model.safetensors" in result.stdout and "Not logged in" in result.stderr


def test_apply_asks_for_consent_before_the_long_work(hub, run, llama, tmp_path, monkeypatch):
    hub.add(REPO, {"config.json": b"{}"})
    monkeypatch.setattr(edit, "perform", lambda *_: pytest.fail("the work began"))
    words = ["--model", llama, "--recipe", "concept", "--no-check", "--output", tmp_path / "out", "--push", REPO]
    assert "--allow public-repo --allow other-model --allow unchecked" in error_of(run("apply", *words))
    assert not (tmp_path / "out").exists()


def test_apply_keeps_the_checkpoint_when_the_upload_fails(hub, run, llama, tmp_path):
    hub.fail("^PUT", DROP)
    words = ["--model", llama, "--recipe", "concept", "--no-check", "--allow", "unchecked", "--push", REPO]
    message = error_of(run("apply", *words, "--output", tmp_path / "out"))
    hub.faults.clear()
    assert run(*retry_words(message)).exit_code == 0
    assert files_in(tmp_path / "out").items() <= hub.repos[REPO].files.items()


def test_a_push_over_an_edit_for_another_attribute_is_refused_before_the_work(hub, folder, llama, tmp_path):
    embedsurgeon.push(folder, REPO)
    with pytest.raises(EmbedsurgeonError, match="other-model"):
        embedsurgeon.apply(llama, "concept", tmp_path / "out", attribute="age", push=REPO)
    assert not (tmp_path / "out").exists()
