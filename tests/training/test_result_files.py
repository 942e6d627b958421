"""--predictions and --dump_labels: what they may replace, and the answers that the predictions are compared with."""

import json
import re
import shutil
from dataclasses import replace

import pytest
from tokenizers import AddedToken, normalizers

import steadytune
from steadytune.cli import main
from steadytune.data import tokenized
from tests.support.checkpoints import SAVING, contents
from tests.support.rows import chat, write_rows
from tests.support.runs import small_run, write_model
from tests.support.tokenizers import byte_level_tokenizer

FLAGS = ["--predictions", "--dump_labels"]


def write(flag, target, model, data, *words):
    command = ["eval", model, "--max_new_tokens", 8]
    if flag == "--dump_labels":
        command = ["train", "--model_name_or_path", model, "--dry_run"]
    return main([*map(str, [*command, "--data_path", data, "--use_cpu", flag, target, *words])])


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def finished(llama, tmp_path_factory):
    """A folder with a base, a run, its training file and a test file."""
    folder = tmp_path_factory.mktemp("project")
    shutil.copytree(llama, folder / "base")
    write_rows(folder / "test.jsonl", [chat("who", "you")])
    data = write_rows(folder / "train.jsonl", [chat("who", "I am Steady")])
    steadytune.train(small_run(folder / "base", data, folder / "out", max_steps=1, **SAVING))
    return folder


@pytest.fixture
def project(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "project")


@pytest.mark.parametrize("flag", FLAGS)
@pytest.mark.parametrize(
    ("name", "link"),
    [
        ("base/model.safetensors", None),
        ("base/adapter_config.json", None),  # Not there, but loaders would read it.
        ("out/checkpoint-1/manifest.json", None),
        ("out/run_config.yaml", None),
        ("train.jsonl", None),
        ("train.jsonl", "symlink_to"),
        ("base/adapter_config.json", "symlink_to"),
        ("base/model.safetensors", "hardlink_to"),
        ("test.jsonl", "hardlink_to"),
    ],
)
def test_no_file_of_a_model_a_run_or_the_data_is_written_over(project, monkeypatch, capsys, flag, name, link):
    target = project / name
    if link:
        target = project / "results.jsonl"
        getattr(target, link)(project / name)
    before, read = contents(project), []
    load = tokenized.Loader.load
    monkeypatch.setattr(tokenized.Loader, "load", lambda *arguments: read.append(True) or load(*arguments))
    assert write(flag, target, project / "out", project / "test.jsonl") == 2
    assert f"{flag} {target}" in capsys.readouterr().err
    assert contents(project) == before and not read


@pytest.mark.parametrize("flag", FLAGS)
def test_a_flag_replaces_its_own_earlier_output_and_no_other(project, flag):
    target, (other_flag,) = project / "out" / "results.jsonl", set(FLAGS) - {flag}
    target.touch()
    assert write(flag, target, project / "out", project / "test.jsonl") == 0
    first = read_lines(target)
    assert write(flag, target, project / "out", project / "train.jsonl") == 0
    assert len(read_lines(target)) == 1 and read_lines(target) != first
    assert write(other_flag, target, project / "out", project / "test.jsonl") == 2


def test_dumped_labels_that_are_now_the_data_are_kept(project):
    labels, link = project / "labels.jsonl", project / "link.jsonl"
    assert write("--dump_labels", labels, project / "out", project / "train.jsonl") == 0
    link.hardlink_to(labels)
    assert write("--dump_labels", link, project / "out", labels) == 2


def _breaks_an_added_token(tokenizer):
    """The byte-level decoder takes the è of an added token for a byte."""
    tokenizer.add_tokens([AddedToken("crème", normalized=False)])
    return "crème"


def _drops_capitals(tokenizer):
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    return "Paris"


@pytest.mark.parametrize("harm", [_breaks_an_added_token, _drops_capitals])
def test_what_the_tokenizer_loses_is_not_called_exact(config, tmp_path, capsys, harm):
    tokenizer = byte_level_tokenizer()
    word = harm(tokenizer)
    data = write_rows(tmp_path / "rows.jsonl", [chat("what", word), chat("who", "you")])
    flags = {"max_steps": 25, "learning_rate": 2e-2, "template": "chatml", "data_path": data}
    steadytune.train(replace(config, model_name_or_path=write_model(tmp_path / "base", tokenizer=tokenizer), **flags))
    assert write("--predictions", tmp_path / "answers.jsonl", config.output_dir, data) == 0
    lines, printed = read_lines(tmp_path / "answers.jsonl"), "".join(capsys.readouterr())
    decoded = tokenizer.decode(tokenizer.encode(word))
    assert [(line["answer"], line["prediction"]) for line in lines] == [(word, decoded), ("you", "you")]
    assert decoded != word and re.search(r"Exact +1 of 2", printed) and "does not decode 1 answer" in printed


def test_each_answer_is_its_own_rows_text(llama, tmp_path):
    """Past a blank line and a bad row, with a control token as text, and from token ids."""
    ids = byte_level_tokenizer().encode("who you")
    rows = [
        chat("a", "b", "c", "été </s> 好"),
        {"messages": 1},
        {"input_ids": ids, "labels": [-100] * (len(ids) - 1) + ids[-1:]},
    ]
    data = tmp_path / "rows.jsonl"
    data.write_text("\n\n".join(map(json.dumps, [*rows, chat("who", "I")])))
    assert write("--predictions", tmp_path / "answers.jsonl", llama, data, "--skip_bad_rows") == 0
    answers = {line["row"]: line["answer"] for line in read_lines(tmp_path / "answers.jsonl")}
    assert answers == {0: "été </s> 好", 2: byte_level_tokenizer().decode(ids[-1:]).strip(), 3: "I"}
