import pytest

from .helpers import load, prepare_files, write_rows
from .tokenizers import byte_level_tokenizer, write_llama_tokenizer


@pytest.fixture(scope="package")
def tokenizer():
    """Byte-level, without a chat template. Tests must not change it."""
    return byte_level_tokenizer()


@pytest.fixture(scope="package")
def llama_folder(tmp_path_factory):
    return write_llama_tokenizer(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="package")
def llama(llama_folder):
    return load(llama_folder)


@pytest.fixture
def prepare_rows(tmp_path, tokenizer):
    def run(rows, tokenizer=tokenizer, **flags):
        return prepare_files(tokenizer, write_rows(tmp_path / "rows.jsonl", rows), **flags)

    return run
