import gc
import os
from collections import defaultdict

import pytest
import torch

from tests.support import runs
from tests.support.commands import python_path
from tests.support.heap import freeze_heap
from tests.support.plots import skip_drawing
from tests.support.rows import prepare_files, write_rows
from tests.support.tokenizers import byte_level_tokenizer

# Tiny models gain nothing from threads, which spin against each other when ranks outnumber cores.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
skip_drawing()
os.environ["PYTHONPATH"] = python_path(os.environ.get("PYTHONPATH"))
gc.set_threshold(100_000)  # As sitecustomize.py does for the other processes.


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the slow cases")


def skip_slow_cases(items):
    """Skip the cases that are marked `full`. If all of a test's are, its first runs, unless `keep_first=False`."""
    cases_by_test = defaultdict(list)
    for item in items:
        cases_by_test[item.path, item.originalname].append(item)
    for cases in cases_by_test.values():
        slow = [case for case in cases if case.get_closest_marker("full")]
        keep_first = slow == cases and slow[0].get_closest_marker("full").kwargs.get("keep_first", True)
        for case in slow[1:] if keep_first else slow:
            case.add_marker(pytest.mark.skip(reason="slow; run scripts/test.sh --full"))


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        skip_slow_cases(items)
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_runtest_logstart():
    freeze_heap()  # Before each test, since the libraries import most of their modules on first use.


@pytest.fixture(scope="session", autouse=True)
def private_data_cache(tmp_path_factory):
    os.environ["HF_DATASETS_CACHE"] = str(tmp_path_factory.mktemp("datasets"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return runs.write_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    return runs.write_chats(tmp_path_factory.mktemp("data") / "chats.jsonl", 17)


@pytest.fixture
def config(llama, chats, tmp_path):
    return runs.small_run(llama, chats, tmp_path / "out")


@pytest.fixture
def matmul():
    """monkeypatch cannot undo a change to these settings, which are no real attributes."""
    yield torch.backends.cuda.matmul
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.fixture(scope="session")
def tokenizer():
    """Byte-level, without a chat template. Tests must not change it."""
    return byte_level_tokenizer()


@pytest.fixture
def prepare_rows(tmp_path, tokenizer):
    def run(rows, tokenizer=tokenizer, **flags):
        return prepare_files(tokenizer, write_rows(tmp_path / "rows.jsonl", rows), **flags)

    return run
