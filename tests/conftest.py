import csv
import gc
import os
from pathlib import Path

import pytest
import tiny
import torch
from click.testing import CliRunner
from hypothesis import settings

from embedsurgeon import cli

DATA = Path(os.environ.get("EMBEDSURGEON_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_configure():
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # for the workers, which would fight over the cores


def pytest_collection_finish():
    gc.freeze()  # unloading a model ends with a collection, which would go through all the libraries' objects


def pytest_unconfigure():
    gc.unfreeze()  # or triton lists its objects as leaks


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch, request):
    monkeypatch.setenv("EMBEDSURGEON_CACHE", str(tmp_path_factory.mktemp("cache")))
    # Tiny models lose more to threads than they gain.
    threads = torch.get_num_threads()
    torch.set_num_threads(threads if "data" in request.fixturenames else 1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def data():
    if not DATA.is_dir():
        pytest.skip("needs the public data sets; set EMBEDSURGEON_TEST_DATA (see docs/development.md)")
    return DATA


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "corpus.tsv"
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter="\t").writerows([("id", "text"), *enumerate(tiny.passages())])
    return path


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """Shared between tests: copy it before changing it."""
    return tiny.save(tmp_path_factory.mktemp("models") / "llama")


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("models") / "bert", "bert")


@pytest.fixture
def run():
    """The command line, in this process."""
    return lambda *words: CliRunner().invoke(cli.main, [str(word) for word in words], catch_exceptions=False)
