"""Finding a model on the Hub and fetching its files at one commit."""

import errno
import glob
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_token,
    hf_hub_download,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils import tqdm

from ..errors import EmbedsurgeonError, first_line
from ..progress import note, progress
from . import contents

UNREACHABLE = (OSError, errors.HTTPError)
LONGEST_WAIT = 2**31 // 1000  # seconds, about 24 days: a socket's poll counts milliseconds in 32 bits

# The environment can set these to years, on which the client's connections overflow.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, LONGEST_WAIT)
constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, LONGEST_WAIT)

Gated = Literal[False, "auto", "manual"] | None  # how the Hub grants access; None if it could not be asked


def status(error: BaseException | None) -> int:
    """The HTTP status behind an error, which the client may have wrapped in another. 0 if there was no answer."""
    if error is None:
        return 0
    if quoted := re.search(r"HTTP status \w+ error \((\d{3})", str(error)):  # Xet transfers give only text
        return int(quoted[1])
    return getattr(getattr(error, "response", None), "status_code", 0) or status(error.__cause__)


def _server_message(error: BaseException | None) -> str:
    if error is None:
        return ""
    return getattr(error, "server_message", None) or _server_message(error.__cause__)


def detail(error: BaseException) -> str:
    """What the server or else the client said, without the token or an address's signature."""
    said = str(error)
    if message := _server_message(error):
        said = f"{status(error)}: {message}"
    elif isinstance(error, RuntimeError) and error.__cause__:  # it names only the file
        said = f"{said} {first_line(error.__cause__)}"
    said = re.sub(r"\?[^\s']+", "", said).replace(get_token() or "\0", "***")
    return " ".join(said.split())[:300].rstrip(". ") or type(error).__name__


def _hidden_bars(advance: Callable[[float], None] | None = None) -> type:
    """Stands in for the client's bars, some of which it draws even in a log. The bytes written go to `advance`."""

    class Hidden(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            self.counts_bytes = options.get("name") == "huggingface_hub.snapshot_download"
            super().__init__(*args, **options | {"disable": True})

        def update(self, n: float | None = 1) -> None:
            if advance and self.counts_bytes:
                advance(n or 0)

    return Hidden


@contextmanager
def _explained(repo: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except (*UNREACHABLE, errors.HFValidationError, RuntimeError) as error:  # Xet transfers raise RuntimeError
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
            raise  # the cache's disk, not the Hub
        if isinstance(error, errors.GatedRepoError):
            message = f"{repo} is gated ({detail(error)}); accept its terms on the Hub, then run `hf auth login`."
        elif status(error) == 403:
            message = f"The Hub refused {repo} ({detail(error)}); check your token's permissions, or give a folder."
        elif isinstance(error, errors.RevisionNotFoundError):
            message = f"{repo} has no revision {revision!r}; give a branch, tag or commit of it."
        elif status(error) == 401 and get_token():
            message = f"The Hub rejected your token for {repo}; check the name, or run `hf auth login` again."
        elif status(error) == 401 or isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            message = (
                f"{repo} is neither a folder nor a model on the Hub; "
                "check the name, or run `hf auth login` if it is private."
            )
        else:
            message = (
                f"Could not get {repo} from the Hub ({first_line(error)}); "
                "check the name and the connection, or give a folder."
            )
        raise EmbedsurgeonError(message) from None


def _cached(repo: str, revision: str | None) -> Path | None:
    """An earlier download's folder, if it got as far as the weights."""
    found = (try_to_load_from_cache(repo, name, revision=revision) for name in contents.CONFIGS)
    if not (folder := next((Path(file).parent for file in found if isinstance(file, str)), None)):
        return None
    entries = (*contents.ENTRY_POINTS, *contents.ADAPTER_WEIGHTS)
    entry = next((name for name in entries if (folder / name).exists()), None)
    if entry and entry.endswith(".json"):
        shards = contents.read_json(folder / entry).get("weight_map", {}).values()
        return folder if all((folder / name).exists() for name in set(shards)) else None
    return folder if entry else None


@dataclass(frozen=True)
class Snapshot:
    repo: str
    commit: str
    sizes: dict[str, int]  # of every file; 0 where the Hub does not say
    cached: Path | None = None  # set where the Hub is out of reach
    gated: Gated = None

    @staticmethod
    def find(repo: str, revision: str | None) -> Snapshot:
        with _explained(repo, revision):
            try:
                info = HfApi().model_info(repo, revision=revision, files_metadata=True, timeout=20)
            except errors.RepositoryNotFoundError, errors.RevisionNotFoundError:
                raise
            except UNREACHABLE as error:
                if not (folder := _cached(repo, revision)):
                    raise
                note(f"The Hub is out of reach ({type(error).__name__}); using the cached copy of {repo}.")
                return Snapshot(repo, folder.name, dict.fromkeys(contents.listing(folder), 0), folder)
            sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
            if config := next((name for name in contents.CONFIGS if name in sizes), None):
                # Only a download by the revision's name makes the cache note its commit, which `_cached` needs.
                hf_hub_download(repo, config, revision=revision, tqdm_class=_hidden_bars())
            return Snapshot(repo, str(info.sha), sizes, gated=info.gated or False)

    def fetch(self, names: list[str], quiet: bool = False) -> Path:
        """The snapshot's folder, with these files in it."""
        if self.cached:
            return self.cached
        missing = [name for name in names if not try_to_load_from_cache(self.repo, name, revision=self.commit)]
        total = sum(self.sizes.get(name, 0) for name in missing)
        shown = nullcontext() if quiet else progress(f"Downloading {self.repo}", total)
        with _explained(self.repo, self.commit), shown as advance:
            patterns, bars = list(map(glob.escape, names)), _hidden_bars(advance)
            return Path(snapshot_download(self.repo, revision=self.commit, allow_patterns=patterns, tqdm_class=bars))
