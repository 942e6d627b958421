"""A folder's splits are followed where the names are plain, and never guessed."""

import gzip
import json

import datasets
import pytest

from steadytune import Config, UserError
from steadytune.data.prepare import prepare
from tests.support.rows import answers, chat, place, prepare_files, write_rows


@pytest.fixture
def folder_of(tmp_path):
    """Makes a folder of files, each with its own name as its one answer."""

    def make(*names):
        for name in names:
            place(tmp_path / "data" / name, name)
        return tmp_path / "data"

    return make


def measured(tokenizer, path, **flags):
    """The answers that `steadytune eval` reads."""
    config = Config(model_name_or_path="unused", data_path=path, dry_run=True, **flags)
    return answers(tokenizer, prepare(config, tokenizer, None, purpose="evaluation").train)


AMBIGUOUS = [
    "web_dev.jsonl",
    "unit_test_writing.jsonl",
    "testset.jsonl",
    "holdout.jsonl",
    "testData.json",
    "heldout/a.jsonl",
    "val2.jsonl",
    "held-out.jsonl",
    "HumanEval.jsonl",
    "evals/a.jsonl",
    "trainval.jsonl",
    "TESTSET.jsonl.gz",
    "web_dev-00000-of-00002.jsonl",
]


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_a_name_that_may_be_a_split_stops_the_run_until_a_flag_names_it(folder_of, tokenizer, name):
    folder = folder_of("train.jsonl", name)
    with pytest.raises(UserError, match=f"{folder / name}.*--data_path.*--eval_data_path"):
        prepare_files(tokenizer, folder)
    assert answers(tokenizer, prepare_files(tokenizer, [folder, folder / name]).train) == ["train.jsonl", name]
    for evaluated in ([folder / name], [folder, folder / name]):
        prepared = prepare_files(tokenizer, folder, eval_data_path=evaluated)
        assert (answers(tokenizer, prepared.train), answers(tokenizer, prepared.eval)) == (["train.jsonl"], [name])


def test_a_keyword_inside_a_word_counts_beside_its_training_twin(folder_of, tokenizer):
    with pytest.raises(UserError, match=r"does not tell .*gsm8ktest"):
        prepare_files(tokenizer, folder_of("gsm8ktrain.jsonl", "gsm8ktest.jsonl"))


def test_a_folder_whose_files_are_all_named_by_themselves(folder_of, tokenizer):
    folder = folder_of("web_dev.jsonl")
    assert answers(tokenizer, prepare_files(tokenizer, [folder, folder / "web_dev.jsonl"]).train) == ["web_dev.jsonl"]


def test_words_that_only_contain_a_keyword_stop_nobody(folder_of, tokenizer):
    words = ["contest", "developer", "device", "interval", "latest", "medieval", "médiéval", "testimony", "values"]
    names = [f"{word}.jsonl" for word in words]
    assert answers(tokenizer, prepare_files(tokenizer, folder_of(*names)).train) == names


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("data/train-00000-of-00001.json", "data/test-00000-of-00002-9f3a.json"),
        ("train_sft-00001-of-00003.json", "test_sft-00000-of-00001.json"),
        ("train/a.json", "test/web_dev.json"),
        ("chats.train.json", "chats.test.json"),
        ("part-0-of-2.train.json", "part-0-of-2.test.json"),
        ("training_1.json", "eval_1.json"),
    ],
)
def test_plain_names_are_split_as_on_the_hub(folder_of, tokenizer, train, test):
    folder = folder_of(train, test)
    prepared = prepare_files(tokenizer, folder, eval_data_path=folder)
    assert (answers(tokenizer, prepared.train), answers(tokenizer, prepared.eval)) == ([train], [test])
    assert measured(tokenizer, folder) == [test]
    on_hub = datasets.data_files.get_data_patterns(str(folder))
    files = datasets.data_files.DataFilesDict.from_patterns(on_hub, str(folder))
    assert [str(folder / train)] in files.values() and [str(folder / test)] in files.values()


@pytest.mark.parametrize(
    "names", [("train.jsonl", "holdout.jsonl"), ("trainset.jsonl", "testset.jsonl"), ("train.jsonl", "more.jsonl")]
)
def test_an_evaluation_folder_never_gives_its_training_file(folder_of, tokenizer, tmp_path, names):
    folder, elsewhere = folder_of(*names), place(tmp_path / "elsewhere.jsonl")
    for trained in (folder / names[0], elsewhere):
        with pytest.raises(UserError, match=f"{names[1]}.*Give --eval_data_path the files"):
            prepare_files(tokenizer, trained, eval_data_path=folder)
    with pytest.raises(UserError, match=f"{names[1]}.*Give --data_path the files"):
        measured(tokenizer, folder)
    assert measured(tokenizer, folder / names[1]) == [names[1]]


def test_a_file_that_is_trained_on_is_a_training_file_whatever_its_name(folder_of, tokenizer):
    folder = folder_of("a.jsonl")
    with pytest.raises(UserError, match="no test or validation split"):
        prepare_files(tokenizer, folder, eval_data_path=folder)
    folder_of("dev.jsonl")
    assert answers(tokenizer, prepare_files(tokenizer, folder / "a.jsonl", eval_data_path=folder).eval) == ["dev.jsonl"]


@pytest.mark.parametrize("names", [["a.jsonl", "b.jsonl"], ["holdout.jsonl"], ["train-00000-of-00001.jsonl"]])
def test_a_folder_of_one_split_is_evaluated_whole(folder_of, tokenizer, tmp_path, names):
    folder = folder_of(*names)
    prepared = prepare_files(tokenizer, place(tmp_path / "elsewhere.jsonl"), eval_data_path=folder)
    assert answers(tokenizer, prepared.eval) == measured(tokenizer, folder) == names


def save(folder, *splits):
    rows = {split: datasets.Dataset.from_list([chat("q", split)]) for split in splits}
    datasets.DatasetDict(rows).save_to_disk(folder)
    return folder


def test_a_saved_dataset_never_gives_its_training_split_to_evaluation(tokenizer, tmp_path):
    odd = save(tmp_path / "odd", "train", "holdout")
    with pytest.raises(UserError, match=f"no test or validation split.*{odd / 'holdout'}"):
        prepare_files(tokenizer, odd, eval_data_path=odd)
    assert answers(tokenizer, prepare_files(tokenizer, odd, eval_data_path=odd / "holdout").eval) == ["holdout"]

    usual = save(tmp_path / "data" / "usual", "train", "test", "validation")
    assert answers(tokenizer, prepare_files(tokenizer, usual.parent, eval_data_path=usual.parent).eval) == ["test"]
    prepared = prepare_files(tokenizer, usual, dataset_train_split="test", eval_data_path=usual)
    assert answers(tokenizer, prepared.eval) == ["validation"]
    assert measured(tokenizer, usual) == ["test"]
    assert measured(tokenizer, usual, dataset_train_split="train") == ["train"]


def test_predictions_are_never_data(folder_of, tokenizer):
    line = {"row": 0, "prompt": "q", "answer": "secret", "prediction": "p", "stopped": True}
    folder = folder_of("a.jsonl")
    write_rows(folder / "answers.jsonl", [line])
    write_rows(folder / "scored.jsonl", [{"score": 1, "turn": 1, **line}])
    (folder / "packed.jsonl.gz").write_bytes(gzip.compress(json.dumps(line).encode()))
    assert answers(tokenizer, prepare_files(tokenizer, folder).train) == measured(tokenizer, folder) == ["a.jsonl"]
    (folder / "a.jsonl").unlink()
    with pytest.raises(UserError, match=r"no data files.*\(--predictions output\): answers.jsonl"):
        prepare_files(tokenizer, folder)
