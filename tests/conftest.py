import os

import pytest
import torch

from . import support

# Tiny models gain nothing from threads, which spin against each other when ranks outnumber cores.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the slow cases")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("full") and not config.getoption("--full"):
            item.add_marker(pytest.mark.skip(reason="slow; run scripts/test.sh --full"))
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def private_data_cache(tmp_path_factory):
    os.environ["HF_DATASETS_CACHE"] = str(tmp_path_factory.mktemp("datasets"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return support.write_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    return support.write_chats(tmp_path_factory.mktemp("data") / "chats.jsonl", 17)


@pytest.fixture
def config(llama, chats, tmp_path):
    return support.small_run(llama, chats, tmp_path / "out")


@pytest.fixture
def matmul():
    """monkeypatch cannot undo a change to these settings, which are no real attributes."""
    yield torch.backends.cuda.matmul
    torch.backends.cuda.matmul.allow_tf32 = False
