"""A seeded sample of WikiDPR's passages, for a few megabytes of download."""

import random
from concurrent.futures import ThreadPoolExecutor

import pyarrow
import pyarrow.parquet
from huggingface_hub import HfApi, HfFileSystem, constants, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers

from .. import cache
from ..checkpoint.download import UNREACHABLE
from ..errors import EmbedsurgeonError, first_line
from ..progress import progress

REPO = "facebook/wiki_dpr"
FOLDER = "data/psgs_w100/no_embeddings"
GROUPS = 14  # the shards are in article order, so one row group is a narrow slice of Wikipedia
PER_GROUP = 500  # passages that a row group is counted on to give
PATIENCE = 5  # seconds
BUFFER = 2**19  # bytes read at once; without it pyarrow fetches a row group's whole column, however large


def passages(count: int, seed: int) -> tuple[list[str], str]:
    """At least `count` passages where there are that many, and the data set's commit."""
    groups = max(GROUPS, -(-count // PER_GROUP))

    def download() -> tuple[list[str], str]:
        try:
            return _download(groups, random.Random(seed))
        except (*UNREACHABLE, pyarrow.ArrowException, KeyError) as error:
            raise EmbedsurgeonError(f"WikiDPR is out of reach ({first_line(error)})") from None

    texts, commit = cache.Entry.of("wikidpr", constants.ENDPOINT, groups, seed).json(download)
    return texts, commit


def _knock(shard: str, commit: str | None) -> None:
    """Files come from another host than the listing, and HfFileSystem would retry a blocked one for minutes."""
    url = hf_hub_url(REPO, shard, repo_type="dataset", revision=commit)
    headers = {**build_hf_headers(), "Range": "bytes=0-3"}
    with get_session().stream("GET", url, headers=headers, timeout=PATIENCE) as response:
        if response.status_code != 206:
            raise ConnectionError(f"a request for part of a file got status {response.status_code}")


def _download(groups: int, rng: random.Random) -> tuple[list[str], str]:
    # This call does not retry, so an unreachable Hub is known within seconds.
    info = HfApi().dataset_info(REPO, timeout=PATIENCE)
    files = [file.rfilename for file in info.siblings or ()]
    shards = sorted(name for name in files if name.startswith(FOLDER + "/") and name.endswith(".parquet"))
    if not shards:
        raise FileNotFoundError(f"{REPO} has no parquet files under {FOLDER}")
    rng.shuffle(shards)
    shards = shards[:groups]
    _knock(shards[0], info.sha)
    system = HfFileSystem(skip_instance_cache=True)

    def read(shard: str, seed: float) -> list[str]:
        choose = random.Random(seed)
        with system.open(f"datasets/{REPO}@{info.sha}/{shard}", "rb", cache_type="none") as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=BUFFER, pre_buffer=False)
            chosen = choose.sample(range(table.num_row_groups), min(table.num_row_groups, -(-groups // len(shards))))
            # A batch, not the whole group, in case a later revision writes much larger groups.
            parts = (next(table.iter_batches(2 * PER_GROUP, [group], ["text"])) for group in chosen)
            return [text for part in parts for text in part["text"].to_pylist()]

    texts = []
    with ThreadPoolExecutor(4) as pool, progress("Reading WikiDPR", len(shards)) as advance:
        for part in pool.map(read, shards, [rng.random() for _ in shards]):
            texts += part
            advance(1)
    return texts, str(info.sha)
