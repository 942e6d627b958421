"""Each file in a data folder is read, or named as skipped."""

import json
import logging

import datasets
import pytest

from steadytune import UserError
from steadytune.data.prepare import dump_labels
from tests.support.rows import answers, chat, dump, place, prepare_files, write_rows


@pytest.fixture
def folder(tmp_path, caplog):
    caplog.set_level(logging.INFO, "steadytune")
    return place(tmp_path / "data" / "a.jsonl", "a").parent


def test_output_folders_and_caches_inside_are_not_data(folder, tokenizer, caplog):
    for name in ("out/notes.json", "old/trainer_state.json", "older/checkpoint-5/manifest.json", "base/config.json"):
        place(folder / name)
    (folder / "base" / "model.safetensors").touch()
    for cache in ("first", "first", "second"):  # The later runs find the caches of the earlier ones.
        prepared = prepare_files(tokenizer, folder, output_dir=folder / "out", cache_dir=folder / cache)
        assert answers(tokenizer, prepared.train) == ["a"]
    assert "(a run's output, a model or a cache): base, first, old, older, out." in caplog.text


def test_the_data_folder_is_the_output_folder_and_the_cache(folder, tokenizer):
    for name in ("trainer_state.json", "config.json", "tokenizer.json", "checkpoint-2/manifest.json", "merged/x.json"):
        place(folder / name)
    for _ in range(2):
        assert answers(tokenizer, prepare_files(tokenizer, folder, output_dir=folder, cache_dir=folder).train) == ["a"]


def test_dumped_labels_beside_the_data_are_not_data(folder, tokenizer, caplog):
    dump_labels(prepare_files(tokenizer, folder).train, folder / "labels.jsonl")
    assert answers(tokenizer, prepare_files(tokenizer, folder).train) == ["a"]
    assert "name the file): labels.jsonl." in caplog.text
    (folder / "a.jsonl").unlink()
    assert answers(tokenizer, prepare_files(tokenizer, folder).train) == ["a"]


def test_linked_subfolders_are_read_once(folder, tokenizer, tmp_path, caplog):
    place(tmp_path / "beside.jsonl")
    elsewhere = place(tmp_path / "elsewhere" / "b.jsonl", "b").parent
    for name, target in {"b": elsewhere, "c": elsewhere, "loop": folder, "up": tmp_path, "gone.json": "none"}.items():
        (folder / name).symlink_to(target)
    assert answers(tokenizer, prepare_files(tokenizer, folder).train) == ["a", "b"]
    assert "(a second way to the same folder): c, loop, up." in caplog.text
    assert "(a broken link): gone.json." in caplog.text


def test_text_files_are_data_only_where_nothing_else_is(folder, tokenizer, caplog):
    for name in ("book.txt", "README.txt", "sheet.xlsx", ".hidden.json"):
        (folder / name).write_text("Once upon a time.")
    assert answers(tokenizer, prepare_files(tokenizer, folder).train) == ["a"]
    for skipped in ("name the file): book.txt.", "(not data): README.txt, sheet.xlsx.", "(hidden): .hidden.json."):
        assert skipped in caplog.text
    (folder / "a.jsonl").unlink()
    (example,) = prepare_files(tokenizer, folder).train
    assert tokenizer.decode(example.input_ids) == "Once upon a time.</s>"


def test_held_out_splits_are_trained_on_only_if_named(folder, tokenizer, caplog):
    held_out = ("test.jsonl", "Dev-1.json", "chats_val.jsonl", "data/validation-00000-of-00001.json", "eval/train.json")
    for name in (*held_out, "latest.jsonl", "chats_train.jsonl", "mine.jsonl"):
        place(folder / name, name)
    prepared = prepare_files(tokenizer, folder, eval_data_path=folder / "mine.jsonl")
    assert answers(tokenizer, prepared.train) == ["a", "chats_train.jsonl", "latest.jsonl"]
    assert "read only if you name it): Dev-1.json, chats_val.jsonl," in caplog.text
    prepared = prepare_files(tokenizer, [folder / "test.jsonl", folder / "eval"], eval_data_path=folder)
    assert answers(tokenizer, prepared.train) == [held_out[0], held_out[4]]
    assert answers(tokenizer, prepared.eval) == list(held_out[1:4])
    with pytest.raises(UserError, match=r"no data files.*another split.*validation-00000"):
        prepare_files(tokenizer, folder / "data")


def test_a_folder_given_for_both_evaluates_on_no_training_row(folder, tokenizer, tmp_path):
    place(folder / "dev.jsonl", "dev")
    prepared = prepare_files(tokenizer, folder, eval_data_path=folder)
    assert (answers(tokenizer, prepared.train), answers(tokenizer, prepared.eval)) == (["a"], ["dev"])
    prepared = prepare_files(tokenizer, write_rows(tmp_path / "other.jsonl", [chat("q", "b")]), eval_data_path=folder)
    assert answers(tokenizer, prepared.eval) == ["a", "dev"]


SPLITS = {name: [chat("q", f"{name} {number}") for number in range(2)] for name in ("train", "test", "extra")}


@pytest.fixture(params=["saved", "saved, by name", "files, by name"])
def with_splits(request, tmp_path):
    """The flags that name a dataset with three splits."""
    folder = tmp_path / "set"
    if request.param.startswith("saved"):
        splits = {name: datasets.Dataset.from_list(rows) for name, rows in SPLITS.items()}
        datasets.DatasetDict(splits).save_to_disk(folder)
    else:
        folder.mkdir()
        files = [
            {"split": name, "path": write_rows(folder / f"{name}.jsonl", rows).name} for name, rows in SPLITS.items()
        ]
        card = {"configs": [{"config_name": "default", "data_files": files}]}
        (folder / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
    return {"paths": folder} if request.param == "saved" else {"paths": (), "dataset_name": folder}


def test_splits_by_name(with_splits, tokenizer, tmp_path):
    def splits(**flags):
        prepared = prepare_files(tokenizer, **with_splits, **flags, cache_dir=tmp_path / "cache")
        return [examples and answers(tokenizer, examples)[0] for examples in (prepared.train, prepared.eval)]

    assert splits() == ["train 0", None]
    assert splits(eval_strategy="epoch") == ["train 0", "test 0"]
    assert splits(dataset_train_split="test", dataset_test_split="extra") == ["test 0", "extra 0"]
    with pytest.raises(UserError, match=r"missing.*extra"):
        splits(dataset_train_split="missing")


def test_a_saved_dataset_in_a_folder(folder, tokenizer, prepare_rows):
    datasets.Dataset.from_list([chat("q", "b")]).save_to_disk(folder / "saved")
    assert dump(prepare_files(tokenizer, folder).train) == dump(prepare_rows([chat("q", "a"), chat("q", "b")]).train)
    with pytest.raises(UserError, match="a --data_path that has splits"):
        prepare_files(tokenizer, folder, dataset_test_split="test")
