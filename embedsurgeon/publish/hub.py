"""Publishing a checkpoint to the Hub, in one commit, and never more than the user meant."""

import shlex
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors, get_token
from huggingface_hub.utils import disable_progress_bars, validate_repo_id

from ..checkpoint import contents, gating
from ..checkpoint import manifest as manifests
from ..checkpoint.download import UNREACHABLE, Gated, detail, status
from ..checkpoint.manifest import CARD, Manifest, Origin
from ..defaults import CONSENTS
from ..errors import EmbedsurgeonError, unknown
from ..evaluation.results import Evaluation, Record
from ..files import StrPath, to_json
from ..progress import counted, note, size

UNCHECKED = {"unchecked": "the checkpoint was written with --no-check"}
LOGIN = "run `hf auth login` with a token that may write"
SETTINGS = (*contents.CONFIGS, "generation_config.json")  # transformers would apply another model's to ours
STRICTNESS = (False, "auto", "manual")


@dataclass(frozen=True)
class Upload:
    repo: str
    private: bool
    files: dict[str, int]  # name: bytes
    removed: list[str]  # files in the repository that would shadow or outlive the new ones
    needs: dict[str, str]  # consents that are missing, and why each is needed; empty unless this is a dry run
    url: str | None = None  # of the commit; None in a dry run
    gated: Gated = False


@dataclass(frozen=True)
class Destination:
    repo: str
    exists: bool = False
    private: bool = True
    commit: str | None = None
    files: tuple[str, ...] = ()
    manifest: Manifest | None = None
    gated: Gated = False


@contextmanager
def _explained(repo: str, retry: str = "") -> Iterator[None]:
    try:
        yield
    except (*UNREACHABLE, RuntimeError, ValueError) as error:
        changed = f"{repo} changed during the push, so nothing was committed; look at what it holds now"
        reasons = {
            400: f"The Hub refused the upload to {repo} ({detail(error)}); correct that",
            401: f"The Hub rejected your token; {LOGIN}",
            403: f"The Hub says you may not write to {repo} ({detail(error)}); correct that, or {LOGIN}",
            409: changed,
            412: changed,
            429: "The Hub is limiting your requests; wait a few minutes",
        }
        reason = reasons.get(
            status(error), f"The Hub request for {repo} failed ({detail(error)}); check the connection"
        )
        raise EmbedsurgeonError(f"{reason}.{retry}") from None


def _may_create(user: dict[str, Any], repo: str) -> bool:
    """As far as the account tells; a fine-grained token may still be refused."""
    owners = [user, *(org for org in user.get("orgs", ()) if org.get("roleInOrg") != "read")]
    reads_only = user.get("auth", {}).get("accessToken", {}).get("role") == "read"
    return not reads_only and repo.split("/")[0].lower() in {owner["name"].lower() for owner in owners}


def _check_name(repo: str, allow: Collection[str]) -> None:
    for consent in set(allow) - set(CONSENTS):
        raise unknown("consent", consent, CONSENTS)
    try:
        validate_repo_id(repo)
    except errors.HFValidationError:
        raise EmbedsurgeonError(f"{repo!r} is not a repository name; give one like name/model-debiased.") from None


def destination(repo: str, allow: Collection[str], retry: str = "") -> Destination:
    """Checks the name, the token and its right to write there, and looks at what the repository holds."""
    _check_name(repo, allow)
    if not get_token():
        raise EmbedsurgeonError(f"You are not logged in to the Hub; {LOGIN}.{retry}")
    api = HfApi()
    with _explained(repo, retry):
        user = api.whoami()
        repo = repo if "/" in repo else f"{user['name']}/{repo}"
        try:
            info = api.model_info(repo)
        except errors.RepositoryNotFoundError:
            if not _may_create(user, repo):
                raise EmbedsurgeonError(
                    f"Your token may not write to {repo}; check the name, or {LOGIN}.{retry}"
                ) from None
            return Destination(repo)
        api.auth_check(repo, write=True)
        files = tuple(file.rfilename for file in info.siblings or ())
        earlier = None
        if manifests.NAME in files:
            with suppress(EmbedsurgeonError), disable_progress_bars():  # an unreadable one counts as another model's
                earlier = manifests.read(Path(api.hf_hub_download(repo, manifests.NAME, revision=info.sha)))
        return Destination(repo, True, bool(info.private), info.sha, files, earlier, info.gated or False)


class Made(NamedTuple):
    """What is known of an edit before the work."""

    source: Origin
    recipe: str
    attributes: Sequence[Record]
    form: str

    @staticmethod
    def of(manifest: Manifest) -> Made:
        return Made(
            manifest["source"], manifest["recipe"]["name"], manifests.attributes(manifest), manifests.form(manifest)
        )

    def identity(self) -> tuple[object, ...]:
        """Edits that agree in these may replace each other unasked."""
        models = [each["repo"] or each["sha256"] for each in (self.source, manifests.base(self.source))]
        return models, self.recipe, {(each["name"], each["sha256"]) for each in self.attributes}, self.form


def _is_private(place: Destination, public: bool) -> bool:
    return place.private if place.exists else not public


def _repository_needs(place: Destination, public: bool, made: Made) -> dict[str, str]:
    needs = {}
    if not place.private and not public:
        needs["public-repo"] = f"{place.repo} exists and is public"
    same = place.manifest and Made.of(place.manifest).identity() == made.identity()
    if not same and set(place.files) - {".gitattributes"}:
        needs["other-model"] = f"{place.repo} holds another model or other files, which this would replace"
    open_to_all = not place.gated and not _is_private(place, public)
    if open_to_all and gating.of_copy(made.source) is None:
        needs["ungated"] = "its source may be gated, which the Hub could not tell, and this copy would be open to all"
    return needs


def _check_needs(check: Evaluation) -> dict[str, str]:
    needs = {}
    if unmeasured := check.unmeasured():
        needs["unchecked"] = f"its check has no finite value for {', '.join(unmeasured)}"
    if more := check.more_bias():
        needs["more-bias"] = f"its check shows significantly more bias ({', '.join(more)})"
    if not needs and not check.improved:
        needs["no-gain"] = "its check shows no significant fall in any bias"
    return needs


def _checkpoint_needs(manifest: Manifest) -> dict[str, str]:
    needs = _check_needs(Evaluation.from_json(manifest["check"])) if manifest["check"] else dict(UNCHECKED)
    if rose := [metric for metrics in manifest.get("rose_later", {}).values() for metric in metrics]:
        needs.setdefault("more-bias", f"results on its card show significantly more bias ({', '.join(rose)})")
    if extra := manifest.get("unrecognised"):
        needs["extra-files"] = f"it has files from a local folder that may be private ({', '.join(extra)})"
    return needs


def _require(needs: dict[str, str], allow: Collection[str], retry: str = "") -> None:
    if missing := {consent: reason for consent, reason in needs.items() if consent not in allow}:
        flags = " ".join(f"--allow {consent}" for consent in missing)
        raise EmbedsurgeonError(f"Not pushed: {'; '.join(missing.values())}. To push anyway, add {flags}.{retry}")


def require_early(place: Destination, made: Made, checked: bool, public: bool, allow: Collection[str]) -> None:
    """The consents that can be asked for before the edit is made."""
    _require(_repository_needs(place, public, made) | ({} if checked else UNCHECKED), allow)


def _contents(folder: Path) -> tuple[Manifest, dict[str, Path | bytes]]:
    """What goes up. The card is the user's to edit, and an unrecognised file is theirs to delete."""
    manifest = manifests.read(folder)
    extra = manifest.get("unrecognised", [])
    manifest["unrecognised"] = [name for name in extra if (folder / name).exists()]
    gone = set(extra) - set(manifest["unrecognised"])
    manifest["files"] = {name: digest for name, digest in manifest["files"].items() if name not in gone}
    for name in manifests.changed(folder, manifest):
        if name != CARD or not (folder / CARD).is_file():
            raise EmbedsurgeonError(f"{folder / name} no longer matches its manifest; restore it or run `apply` again.")
    try:
        (folder / CARD).read_text(encoding="utf-8")
    except UnicodeDecodeError:
        raise EmbedsurgeonError(f"{folder / CARD} is not UTF-8 text; save it as UTF-8.") from None
    files: dict[str, Path | bytes] = {name: folder / name for name in (*manifest["files"], manifests.NAME)}
    if gone:  # even the name of a deleted file may be private
        files[manifests.NAME] = to_json(manifest).encode()
    return manifest, files


def _stale(place: Destination, files: Collection[str]) -> list[str]:
    """Files in the repository that would shadow the new ones, or that an earlier push left."""
    earlier = place.manifest["files"] if place.manifest else ()
    return [
        name
        for name in place.files
        if name not in (*files, ".gitattributes")
        and (
            name in (*SETTINGS, *earlier)
            or contents.is_tokenizer(name)
            or ("/" not in name and contents.is_weights(name))
        )
    ]


def push(
    folder: StrPath, repo: str, *, public: bool = False, allow: Collection[str] = (), dry_run: bool = False
) -> Upload:
    """Uploads the files that a checkpoint's manifest lists.

    A new repository is private unless `public`. `allow` holds the consents given, from CONSENTS. A dry run sends
    nothing, works without a login, and reports the missing consents instead of refusing. The copy of a gated
    source is gated too, unless "ungated" is allowed.
    """
    allow = [allow] if isinstance(allow, str) else allow
    _check_name(repo, allow)
    manifest, files = _contents(Path(folder).expanduser())
    sizes = {name: len(file) if isinstance(file, bytes) else file.stat().st_size for name, file in files.items()}

    words = ["embedsurgeon", "push", str(folder), "--repo", repo, *["--public"] * public, *["--dry-run"] * dry_run]
    retry = f" The checkpoint is kept; retry with: {shlex.join(words + [w for c in allow for w in ('--allow', c)])}"
    if dry_run and not get_token():
        note(f"Not logged in, so {repo} is taken to be new; {LOGIN} to see what it holds.")
        place = Destination(repo)
    else:
        place = destination(repo, allow, retry)
    wanted = False if "ungated" in allow else gating.of_copy(manifest["source"], Path(folder).expanduser())
    manifest["source"]["gated"] = wanted  # for _repository_needs; the manifest that goes up is unchanged
    gated = max(place.gated, wanted or False, key=STRICTNESS.index)
    needs = _repository_needs(place, public, Made.of(manifest)) | _checkpoint_needs(manifest)
    removed = _stale(place, files)
    private = _is_private(place, public)
    if public and private:  # making it public would publish its whole history too
        note(f"{place.repo} exists and stays private; change that in its settings on the Hub.")
    if gated != place.gated:
        note(f"The source is gated, so a push gates {place.repo} too ({gated} approval); --allow ungated does not.")
    if dry_run:
        missing = {consent: reason for consent, reason in needs.items() if consent not in allow}
        return Upload(place.repo, private, sizes, removed, missing, gated=gated)
    _require(needs, allow, retry)

    note(f"Uploading {counted(len(sizes), 'file')} ({size(sum(sizes.values()))}) to {place.repo}.")
    api = HfApi()
    # The client's bars stay open when an upload fails, and in a log they would run into our message.
    with _explained(place.repo, retry), nullcontext() if sys.stderr.isatty() else disable_progress_bars():
        if not place.exists:
            api.create_repo(place.repo, private=private)  # without exist_ok, which would accept a public one
        if gated != place.gated:  # before any file is there, and in a private repository, which may be opened later
            api.update_repo_settings(place.repo, gated=gated)
        commit = api.create_commit(
            place.repo,
            [*(CommitOperationAdd(name, file) for name, file in files.items()), *map(CommitOperationDelete, removed)],
            commit_message=f"Upload the {manifest['recipe']['name']} edit, made with embedsurgeon",
            parent_commit=place.commit,  # the consents were given for this state of the repository
        )
    return Upload(place.repo, private, sizes, removed, {}, commit.commit_url, gated)
