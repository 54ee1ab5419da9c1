"""Publishing a checkpoint to the Hub, in one commit, and never more than the user meant."""

import re
import shlex
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors, get_token
from huggingface_hub.utils import validate_repo_id

from ..defaults import CONSENTS
from ..errors import EmbedsurgeonError, first_line, unknown
from ..evaluation.results import Evaluation
from ..files import StrPath
from . import contents
from . import manifest as manifests
from .download import UNREACHABLE
from .manifest import CARD, Manifest

LOGIN = "run `hf auth login` with a token that may write"


@dataclass(frozen=True)
class Upload:
    repo: str
    private: bool
    files: dict[str, int]  # name: bytes
    removed: list[str]  # weights in the repository that would shadow or outlive the new ones
    needs: dict[str, str]  # consents that are missing, and why each is needed; empty unless this is a dry run
    url: str | None = None  # of the commit; None in a dry run


@dataclass(frozen=True)
class Destination:
    repo: str
    exists: bool = False
    private: bool = True
    commit: str | None = None
    files: tuple[str, ...] = ()
    manifest: Manifest | None = None


@contextmanager
def _explained(repo: str, retry: str = "") -> Iterator[None]:
    try:
        yield
    except (*UNREACHABLE, RuntimeError, ValueError) as error:
        cause: BaseException = error.__cause__ or error  # uploads and card validation wrap what went wrong
        status = getattr(getattr(cause, "response", getattr(error, "response", None)), "status_code", 0)
        reasons = {
            401: f"The Hub rejected your token; {LOGIN}",
            403: f"Your token may not write to {repo}; check the name, or {LOGIN}",
            429: "The Hub is limiting your requests; wait a few minutes",
        }
        detail = re.sub(r"\?\S+", "", first_line(error)).replace(get_token() or "\0", "***")  # no signed address
        reason = reasons.get(status, f"The Hub request for {repo} failed ({detail}); check the connection")
        raise EmbedsurgeonError(f"{reason}.{retry}") from None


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
        owners = {name.lower() for name in (user["name"], *(org["name"] for org in user.get("orgs", ())))}
        reads_only = user.get("auth", {}).get("accessToken", {}).get("role") == "read"
        if reads_only or repo.split("/")[0].lower() not in owners:
            raise EmbedsurgeonError(f"Your token may not write to {repo}; check the name, or {LOGIN}.{retry}")
        try:
            info = api.model_info(repo)
        except errors.RepositoryNotFoundError:
            return Destination(repo)
        files = tuple(file.rfilename for file in info.siblings or ())
        earlier = None
        if manifests.NAME in files:
            with suppress(EmbedsurgeonError):  # an unreadable one counts as another model's
                earlier = manifests.read(Path(api.hf_hub_download(repo, manifests.NAME, revision=info.sha)))
        return Destination(repo, True, bool(info.private), info.sha, files, earlier)


def _identity(manifest: Manifest) -> tuple[str, str]:
    return manifest["source"]["repo"] or manifest["source"]["sha256"], manifest["recipe"]["name"]


def repository_needs(place: Destination, public: bool, manifest: Manifest) -> dict[str, str]:
    """Only the manifest's source and recipe are read, so this can be asked before the edit is made."""
    needs = {}
    if not place.private and not public:
        needs["public-repo"] = f"{place.repo} exists and is public"
    same = place.manifest and _identity(place.manifest) == _identity(manifest)
    if not same and set(place.files) - {".gitattributes"}:
        needs["other-model"] = f"{place.repo} holds another model or other files, which this would replace"
    return needs


def checkpoint_needs(manifest: Manifest) -> dict[str, str]:
    needs = {}
    if not manifest["check"]:
        needs["unchecked"] = "the checkpoint was written with --no-check"
    elif more := Evaluation.from_json(manifest["check"]).more_bias():
        needs["more-bias"] = f"its check shows significantly more bias ({', '.join(more)})"
    if extra := manifest.get("unrecognised"):
        needs["extra-files"] = f"it has files from a local folder that may be private ({', '.join(extra)})"
    return needs


def require(needs: dict[str, str], allow: Collection[str], retry: str = "") -> None:
    if missing := {consent: reason for consent, reason in needs.items() if consent not in allow}:
        flags = " ".join(f"--allow {consent}" for consent in missing)
        raise EmbedsurgeonError(f"Not pushed: {'; '.join(missing.values())}. To push anyway, add {flags}.{retry}")


def push(
    folder: StrPath, repo: str, *, public: bool = False, allow: Collection[str] = (), dry_run: bool = False
) -> Upload:
    """Uploads the files that a checkpoint's manifest lists.

    A new repository is private unless `public`. `allow` holds the consents given, from CONSENTS. A dry run sends
    nothing, works without a login, and reports the missing consents instead of refusing.
    """
    path, allow = Path(folder).expanduser(), [allow] if isinstance(allow, str) else allow
    _check_name(repo, allow)
    manifest = manifests.read(path)
    # The card is the user's to edit, and a file from a local source is theirs to delete.
    gone = {name for name in manifest.get("unrecognised", ()) if not (path / name).exists()}
    if changed := [
        n for n in manifests.changed(path, manifest) if n not in gone and not (n == CARD and (path / n).exists())
    ]:
        raise EmbedsurgeonError(f"{path / changed[0]} no longer matches its manifest; restore it or run `apply` again.")
    manifest["unrecognised"] = [name for name in manifest.get("unrecognised", ()) if name not in gone]
    files = {name: (path / name).stat().st_size for name in (*manifest["files"], manifests.NAME) if name not in gone}

    words = ["embedsurgeon", "push", str(folder), "--repo", repo, *["--public"] * public]
    retry = f" The checkpoint is kept; retry with: {shlex.join(words + [w for c in allow for w in ('--allow', c)])}"
    place = Destination(repo) if dry_run and not get_token() else destination(repo, allow, retry)
    needs = repository_needs(place, public, manifest) | checkpoint_needs(manifest)
    ours = place.manifest["files"] if place.manifest else ()
    shadows = ("adapter_config.json", *ours)
    removed = [
        name
        for name in place.files
        if name not in files
        and name != ".gitattributes"
        and (name in shadows or ("/" not in name and contents.is_weights(name)) or contents.is_tokenizer(name))
    ]
    private = place.private if place.exists else not public
    if dry_run:
        return Upload(place.repo, private, files, removed, {c: why for c, why in needs.items() if c not in allow})
    require(needs, allow, retry)

    api = HfApi()
    with _explained(place.repo, retry):
        if not place.exists:
            api.create_repo(place.repo, private=private)  # without exist_ok, which would accept a public one
        commit = api.create_commit(
            place.repo,
            [*(CommitOperationAdd(name, path / name) for name in files), *map(CommitOperationDelete, removed)],
            commit_message=f"Upload the {manifest['recipe']['name']} edit, made with embedsurgeon",
            parent_commit=place.commit,  # the consents were given for this state of the repository
        )
    return Upload(place.repo, private, files, removed, {}, commit.commit_url)
