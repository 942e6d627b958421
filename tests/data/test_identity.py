"""Unchanged data keeps the fingerprint that checkpoints hold, and a difference is explained."""

import json
from dataclasses import asdict
from pathlib import Path

from steadytune.checkpoint.format import read_manifest
from steadytune.identity import DataIdentity, data_differences
from steadytune.model.build import data_identity
from tests.support.rows import chat, load, prepare_files

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"


def test_the_data_of_a_released_checkpoint_is_the_same_data():
    saved = read_manifest(FORMAT_1 / "checkpoint-2").identity.data
    prepared = prepare_files(load(FORMAT_1 / "model"), FORMAT_1 / "chats.jsonl", max_length=96)
    assert data_differences(saved, data_identity(prepared)) == []


def test_an_edited_file_is_named(prepare_rows):
    saved = data_identity(prepare_rows([chat("q", "a")]))
    (text,) = data_differences(saved, data_identity(prepare_rows([chat("q", "b")])))
    assert "the rows that were read have changed" in text


def test_a_changed_flag_is_named(prepare_rows):
    rows = [chat("q", "a", "q", "b")]
    saved = DataIdentity(**json.loads(json.dumps(asdict(data_identity(prepare_rows(rows))))))
    (text,) = data_differences(saved, data_identity(prepare_rows(rows, train_on="last_answer")))
    assert "--train_on was answers, and is now last_answer" in text
