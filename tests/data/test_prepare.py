"""The cache, the workers, the held-out split and the dump."""

import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import datasets
import pytest

from steadytune import UserError
from steadytune.data import cache, tokenized
from steadytune.data import prepare as preparation
from steadytune.data.tokenized import encode_to_file, map_in_order
from steadytune.errors import RunError
from tests.support.rows import chat, dump, learned, prepare_files, write_rows
from tests.support.tokenizers import byte_level_tokenizer, trl_template

ROWS = [chat(f"q{number}", f"a{number}") for number in range(40)]
needs_two_cores = pytest.mark.skipif(os.cpu_count() < 2, reason="workers start only with several cores")


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """Has an item for each time that data was tokenized, into an empty cache."""
    calls = []
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tokenized, "encode_to_file", lambda *args: calls.append(args) or encode_to_file(*args))
    return calls


def test_the_cache_follows_content_not_names_or_times(builds, tokenizer, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [chat("q", "a")])
    first, written = prepare_files(tokenizer, path), path.stat()
    moved = prepare_files(byte_level_tokenizer(), path := path.rename(tmp_path / "b.jsonl"), seed=1, learning_rate=1.0)
    assert len(builds) == 1
    assert (dump(moved.train), moved.summary) == (dump(first.train), first.summary)

    os.utime(write_rows(path, [chat("q", "b")]), ns=(written.st_atime_ns, written.st_mtime_ns))
    assert prepare_files(tokenizer, path).train.fingerprint != first.train.fingerprint


def test_what_changes_the_labels_misses_the_cache(builds, prepare_rows, tmp_path):
    template = tmp_path / "own.jinja"
    changes = [
        {},
        {"max_length": 150},
        {"train_on": "all"},
        {"block_size": 8},
        {"columns": "messages=messages"},
        {"drop_reasoning": True},
        {"template": "chatml"},
        {"template": "chatml", "chat_template_kwargs": {"enable_thinking": True}},
        {"template": "selfrag"},
        {"template": "selfrag", "use_special_tokens": True},
        {"tokenizer": byte_level_tokenizer(special=("<other>",))},
        {"tokenizer": byte_level_tokenizer(eos_token="<s>")},
        {"overwrite_cache": True},
    ]
    for flags in changes:
        prepare_rows(ROWS, **flags)
    for name in ("qwen2", "smollm2"):
        template.write_text(trl_template(name).read_text())
        prepare_rows(ROWS, template=template)
    assert len(builds) == len(changes) + 2


def test_cached_bad_rows_are_reported_under_the_files_present_name(builds, tokenizer, tmp_path):
    good = write_rows(tmp_path / "good.jsonl", ROWS)
    for name in ("a.jsonl", "b.jsonl"):
        with pytest.raises(UserError, match=f"{name}, line 1"):
            prepare_files(tokenizer, (good, write_rows(tmp_path / name, [{"foo": 1}])))
    assert len(builds) == 1


def test_datasets_opens_the_cache_and_a_cut_file_is_rebuilt(builds, prepare_rows, tmp_path):
    expected = dump(prepare_rows(ROWS).train)
    (file,) = (tmp_path / "cache").rglob("*.arrow")
    assert [(row["row"], row["input_ids"], row["labels"]) for row in datasets.Dataset.from_file(str(file))] == expected
    os.truncate(file, 1000)
    assert dump(prepare_rows(ROWS).train) == expected
    assert len(builds) == 2


@pytest.mark.parametrize("overwrite", [False, True])
def test_ranks_that_start_together_tokenize_once(monkeypatch, tmp_path, overwrite):
    arrived, lock, made = threading.Barrier(3), cache._lock, []

    def lock_together(folder):
        arrived.wait(60)
        return lock(folder)

    def make(path):
        made.append(path.write_text("tokens"))
        return tokenized.Summary()

    monkeypatch.setattr(cache, "_lock", lock_together)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: cache.cached(tmp_path / "key", make, overwrite), range(3)))
    assert len(made) == 1
    assert [path.read_text() for path, _ in results] == ["tokens"] * 3


def test_a_cache_that_cannot_be_written(prepare_rows, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="--cache_dir"):
        prepare_rows(ROWS, cache_dir=tmp_path / "file")


def test_chunks_and_workers_change_nothing(prepare_rows, monkeypatch):
    rows = [*ROWS[:10], {}, *[{"foo": 1}] * 7, *ROWS[10:], chat("</s>", "a")]
    whole = prepare_rows(rows, skip_bad_rows=True, preprocessing_num_workers=1)
    expected = dump(whole.train)
    monkeypatch.setattr(tokenized, "_CHUNK_ROWS", 3)
    split = prepare_rows(rows, skip_bad_rows=True, preprocessing_num_workers=2, overwrite_cache=True)
    assert (dump(split.train), split.summary, split.train.fingerprint) == (
        expected,
        whole.summary,
        whole.train.fingerprint,
    )


@needs_two_cores
def test_workers_are_other_processes_and_read_little_ahead():
    source = iter(range(1000))
    results = map_in_order(lambda item: (item, os.getpid()), source, 2)
    first, worker = next(results)
    assert (first, worker != os.getpid()) == (0, True)
    assert next(source) < 10
    results.close()


@needs_two_cores
def test_a_killed_worker():
    parent = os.getpid()
    with pytest.raises(RunError, match="--preprocessing_num_workers"):
        list(map_in_order(lambda _: os.getpid() != parent and signal.raise_signal(signal.SIGKILL), range(9), 2))


def test_the_held_out_split(prepare_rows):
    rows = [chat(f"q{number}", "a", "q", "b") for number in range(40)]
    flags = {"template": trl_template("qwen3"), "eval_fraction": 0.25}  # Two examples for each row.
    prepared = prepare_rows(rows, **flags)
    held = set(prepared.eval.rows)
    assert len(held) == 10
    assert held.isdisjoint(prepared.train.rows)
    everything = dump(prepare_rows(rows, template=flags["template"]).train)
    assert sorted(dump(prepared.train) + dump(prepared.eval)) == sorted(everything)
    assert set(prepare_rows(rows, **flags, seed=7, data_seed=42).eval.rows) == held
    assert set(prepare_rows(rows, **flags, seed=7).eval.rows) != held


@pytest.mark.parametrize("fraction", [0.001, 0.999])
def test_neither_side_of_a_split_is_empty(prepare_rows, fraction):
    prepared = prepare_rows(ROWS[:2], eval_fraction=fraction)
    assert (len(prepared.train), len(prepared.eval)) == (1, 1)
    with pytest.raises(UserError, match="at least 2"):
        prepare_rows(ROWS[:1], eval_fraction=fraction)


def test_dump_labels(prepare_rows, tokenizer, tmp_path):
    examples = prepare_rows([{"text": "I am"}, {"text": "Steady"}]).train
    preparation.dump_labels(examples, tmp_path / "new" / "labels.jsonl")
    ids = [tokenizer.encode(text + "</s>") for text in ("I am", "Steady")]
    assert list(map(json.loads, (tmp_path / "new" / "labels.jsonl").read_text().splitlines())) == [
        {"row": row, "input_ids": own, "labels": [-100, *own[1:]]} for row, own in enumerate(ids)
    ]
    with pytest.raises(UserError, match="Cannot write --dump_labels"):
        preparation.dump_labels(examples, tmp_path)


@pytest.mark.parametrize("restored", [False, True])
def test_a_file_rewritten_while_it_is_tokenized_is_not_stored(monkeypatch, tokenizer, tmp_path, restored):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    path = write_rows(tmp_path / "rows.jsonl", [chat("q", "old")])

    def build_from_another_version(*args):
        write_rows(path, [chat("q", "new")])
        summary = encode_to_file(*args)
        if restored:
            write_rows(path, [chat("q", "old")])
        return summary

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"rows.jsonl changed while it was read"):
        patch.setattr(tokenized, "encode_to_file", build_from_another_version)
        prepare_files(tokenizer, path)
    (example,) = prepare_files(tokenizer, write_rows(path, [chat("q", "old")])).train
    assert learned(tokenizer, example) == [" old</s>"]


def damage(file, old, new):
    """In place, as a failing disk does it."""
    at = file.read_bytes().index(old)
    with file.open("r+b") as opened:
        opened.seek(at)
        opened.write(new)


def test_damage_that_keeps_the_size_is_never_trained_on(builds, prepare_rows, tmp_path, caplog):
    first = prepare_rows(ROWS)
    expected = dump(first.train)
    (file,) = (tmp_path / "cache").rglob("*.arrow")
    damage(file, first.train[0].input_ids.astype("int32").tobytes(), b"\7")
    with pytest.raises(RunError, match="damaged during the run"):
        dump(first.train)
    assert dump(prepare_rows(ROWS).train) == expected
    assert "is damaged, so the data is tokenized again" in caplog.text
    damage(file.with_name("summary.json"), b'"rows": 40', b'"rows": 41')
    assert prepare_rows(ROWS).summary == first.summary
    assert len(builds) == 3
