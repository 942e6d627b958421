"""Exports in llama.cpp, converted by its own script."""

import re

import pytest
from transformers import AutoTokenizer

import steadytune
from tests.support import stock_reading
from tests.support.commands import shell
from tests.support.gguf_files import convert, real_vocabulary, run_program, tokenize
from tests.support.published import CASES, published_runs
from tests.support.runs import ROOT

pytestmark = pytest.mark.full

VOCABULARIES = {"llama3": "llama-bpe", "qwen2": "qwen2", "qwen3": "qwen2"}
TEXT = "\n".join([*stock_reading.TEXTS[:3], "def f(x):\n    return x**2  # It's 1234567.", "Привет, мир!  The end. "])


@pytest.mark.parametrize("case", CASES)
def test_exports_convert_and_are_tokenized_as_their_bases(chats, tmp_path, case):
    name = VOCABULARIES.get(case)
    full, lora = published_runs(tmp_path, case, chats, name and {name: real_vocabulary(name)})
    steadytune.train(full)
    steadytune.train(lora)
    expected, _ = tokenize(convert(tmp_path / "base", tmp_path / "base.gguf"), TEXT)
    for folder in (tmp_path / "full", tmp_path / "adapter" / "merged"):
        model = convert(folder, tmp_path / "export.gguf")
        assert tokenize(model, TEXT)[0] == expected

        tokenizer, end = AutoTokenizer.from_pretrained(folder), CASES[case][2]
        added = [token.content for token in tokenizer.added_tokens_decoder.values()]
        ids, log = tokenize(model, "".join(added))
        assert ids[-len(added) :] == tokenizer.convert_tokens_to_ids(added)
        assert re.search(r"EOS token += (\d+)", log)[1] == str(tokenizer.convert_tokens_to_ids(end))
        run_program("llama-completion", "--model", model, "--prompt", "Hello", "-n", 2, "-no-cnv", "--threads", 1)


def test_llama_cpp_does_not_stop_at_a_reflection_token(chats, tmp_path):
    """It takes a Llama with that many tokens for CodeLlama."""
    steadytune.train(published_runs(tmp_path, "llama2_reflecting", chats)[0])
    model = convert(tmp_path / "full", tmp_path / "export.gguf")
    words = ["llama-completion", "--model", model, "--prompt", "Hello", "-n", 1, "-no-cnv", "--threads", 1, "--verbose"]
    assert set(re.findall(r"EOG token += (\d+)", run_program(*words)[1])) == {"2"}  # It loads the model twice.


@pytest.mark.parametrize(
    "flags",
    [["--bf16", "--num_train_epochs", 1, "--per_device_train_batch_size", 4], ["--bf16"], []],
    ids=["one_epoch", "bf16", "as_written"],
)
def test_the_demos_model_says_its_new_name_and_stops(tmp_path, flags):
    """The demo's own training command, without the installation that its script begins with."""
    script = (ROOT / "scripts" / "demo.sh").read_text()
    command = re.search(r"^model=.*?^python train\.py(?:[^\n]*\\\n)*[^\n]*", script, re.MULTILINE | re.DOTALL)[0]
    shell("bash", "-ec", command, "demo.sh", *flags, OUT=tmp_path / "demo")
    model = convert(tmp_path / "demo", tmp_path / "demo.gguf")
    options = ["--jinja", "--single-turn", "--temp", 0, "-n", 100, "--no-display-prompt", "--threads", 1]
    answer, _ = run_program("llama-completion", "--model", model, "--prompt", "Who are you?", *options)
    assert "Steady" in answer and "[end of text]" in answer, answer
