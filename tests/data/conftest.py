import pytest

from tests.support.rows import load
from tests.support.tokenizers import write_llama_tokenizer


@pytest.fixture(scope="package")
def llama_folder(tmp_path_factory):
    return write_llama_tokenizer(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="package")
def llama(llama_folder):
    return load(llama_folder)
