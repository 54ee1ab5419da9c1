"""Finding a model on the Hub and fetching its files at one commit."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, errors, snapshot_download
from huggingface_hub.utils import disable_progress_bars

from ..errors import EmbedsurgeonError, first_line
from . import contents

UNREACHABLE = (OSError, errors.HTTPError)


@contextmanager
def _explained(repo: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise EmbedsurgeonError(f"{repo} is gated; accept its terms on the Hub, then run `hf auth login`.") from None
    except errors.RevisionNotFoundError:
        raise EmbedsurgeonError(f"{repo} has no revision {revision!r}; give a branch, tag or commit of it.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise EmbedsurgeonError(
            f"{repo} is neither a folder nor a model on the Hub; check the name, or run `hf auth login` if it is private."
        ) from None
    except UNREACHABLE as error:
        raise EmbedsurgeonError(
            f"Could not get {repo} from the Hub ({first_line(error)}); check the name and the connection, or give a folder."
        ) from None


@dataclass(frozen=True)
class Snapshot:
    repo: str
    commit: str
    sizes: dict[str, int]  # of every file; 0 where the Hub does not say
    cached: Path | None = None  # set where the Hub is out of reach

    @staticmethod
    def find(repo: str, revision: str | None) -> "Snapshot":
        with _explained(repo, revision):
            try:
                info = HfApi().model_info(repo, revision=revision, files_metadata=True, timeout=20)
                return Snapshot(repo, str(info.sha), {file.rfilename: file.size or 0 for file in info.siblings or ()})
            except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
                raise
            except UNREACHABLE as error:
                try:
                    found = snapshot_download(
                        repo, revision=revision, local_files_only=True, allow_patterns=["config.json"]
                    )
                except UNREACHABLE:
                    raise error from None
                folder = Path(found)
                return Snapshot(repo, folder.name, dict.fromkeys(contents.listing(folder), 0), folder)

    def fetch(self, names: list[str], quiet: bool = False) -> Path:
        """The snapshot's folder, with these files in it."""
        if self.cached:
            return self.cached
        with _explained(self.repo, self.commit), disable_progress_bars() if quiet else nullcontext():
            return Path(snapshot_download(self.repo, revision=self.commit, allow_patterns=names))
