"""Bad input ends in a message with the place and the cause."""

import gzip
import json

import pyarrow as pa
import pytest

from steadytune import UserError
from steadytune.data.read.records import MAX_DEPTH, MAX_MESSAGES, MAX_ROW_CHARS
from tests.support.rows import chat, dump, prepare_files, turn, write_rows

GOOD = json.dumps(chat("q", "a"))
DEEP = "[" * 100_000


def message(tokenizer, path, content, **flags):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(UserError) as caught:
        prepare_files(tokenizer, path, **flags)
    return str(caught.value)


BAD_LINES = [
    ('{"text": "cut', "not valid JSON: unterminated string at column 10"),
    ('{"text": "a", "text": "b"}', 'the key "text" appears twice'),
    ('{"text": "a", "Text": "b"}', "given twice, in different letter cases"),
    ('{"text": "\\ud83d"}', "not valid Unicode"),
    ('{"text": 1' + "0" * 5000 + "}", "too many digits"),
    ('{"text": "a", "x": ' + "[" * MAX_DEPTH + "]" * MAX_DEPTH + "}", "nested deeper than the limit of 64"),
    (DEEP, "nested deeper"),
    (["a"], "the row is a list, not an object"),
    ({"foo": 1}, 'the fields are "foo". Say which is which, as with --columns instruction=FIELD'),
    ({"messages": []}, "the conversation is empty"),
    ({"messages": [turn("narrator", "x")]}, 'turn 1 has the unknown role "narrator"'),
    (chat("q"), "no assistant turn"),
    (chat("q", ""), "the answer is empty"),
    (chat("q", None), "the text of turn 2 is missing or null"),
    (chat([{"type": "image"}], "a"), 'a part of type "image"'),
    (chat(*["x"] * (MAX_MESSAGES + 2)), "limit of 2,000 messages"),
    ({**chat("q", "a", system="one"), "system": "two"}, "a different system turn"),
    ({"instruction": "q", "output": None, "text": "q"}, "is missing or null"),
    ({"prompt": "q", "completion": "", "text": "q"}, "the answer is empty"),
    ({"instruction": "q", "output": "a", "response": "b"}, '"output" and "response" are both filled'),
    ({"instruction": "q", "output": {"a": 1}}, "is an object, not text"),
    ({"instruction": "q", "output": "a", "history": ["x"]}, "[prompt, answer] pairs"),
    ({"conversations": [{"from": "function_call", "value": "add(1)"}]}, "the tool call in turn 1 is not valid JSON"),
]


@pytest.mark.parametrize(("row", "cause"), BAD_LINES, ids=[cause for _, cause in BAD_LINES])
def test_a_bad_line(tokenizer, tmp_path, row, cause):
    path, line = tmp_path / "rows.jsonl", row if isinstance(row, str) else json.dumps(row)
    total, problem, advice = message(tokenizer, path, f"{GOOD}\n\n{line}\n{GOOD}\n").splitlines()
    assert "1 bad row out of 3" in total
    assert problem.startswith(f"  {path}, line 3: ")
    assert cause in problem
    assert "--skip_bad_rows" in advice


BAD_FILES = [
    ("", "has no rows"),
    ("[]", "has no rows"),
    (f'[\n{GOOD},\n{{"foo": 1}}\n]', "line 3, row 1 (from 0): no known shape"),
    (f"[\n{GOOD}\n{GOOD}]", "line 3: not valid JSON: expecting ',' delimiter"),
    (f"[\n{GOOD},\n{GOOD[:26]}", "line 3: not valid JSON: unterminated string"),
    (f"[\n{GOOD},]", "line 2: not valid JSON: illegal trailing comma"),
    (f"[\n{GOOD}", "the file ends before its closing bracket"),
    (DEEP, "nested deeper"),
    ('prompt,completion\n"two\nlines",a\nq,1,5\n', "line 4: the header has 2 cells and the row 3"),
    ('prompt,completion\nq,a\nq,"open\nq,a\n', "line 3: a quoted cell is not closed"),
    ("prompt,completion\nq,café\n".encode("cp1252"), "save the file as UTF-8"),
    ("a,b\n1,2\n", "nor a table with a known header"),
    (gzip.compress(GOOD.encode())[:-9], "damaged or cut short"),
    (pa.compress(f"{GOOD}\n".encode() * 9, "zstd", asbytes=True)[:-9], "damaged or cut short"),
    ("problem;solution\nq;a\n", 'the fields are "problem", "solution". Say which is which, as with --columns'),
    ("1+1?,2\nWhat is txt for?,Text\n3+3?,6\n", "has no header: line 2"),
    (f'{{"train": [{GOOD}], "test": [{GOOD}]}}', 'rows under several keys ("train", "test")'),
    ('[{"message_id": 1, "role": "user", "text": "q"}]', "one message, not a conversation"),
    ('{"turns": [{"question": "q", "answer": "a"}]}\n' * 2, 'line 2: no known shape fits: the fields are "turns"'),
    (b"PAR1 and no more", "damaged or cut short"),
    (b"PK\x03\x04", "an Excel workbook"),
    ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
]


@pytest.mark.parametrize(("content", "cause"), BAD_FILES, ids=[cause for _, cause in BAD_FILES])
def test_a_bad_file(tokenizer, tmp_path, content, cause):
    text = message(tokenizer, tmp_path / "data", content)
    assert cause in text
    assert str(tmp_path / "data") in text


@pytest.mark.parametrize("layout", ['{"text": "%s"}\n', '[{"text": "%s"}]', "text\n%s\n"])
def test_the_limit_on_row_size(tokenizer, tmp_path, layout):
    assert "limit of 16,000,000 characters" in message(
        tokenizer, tmp_path / "data", layout % ("a" * (MAX_ROW_CHARS + 1))
    )


def test_a_long_row_within_the_limit_is_truncated(prepare_rows, tokenizer):
    (example,) = prepare_rows([{"text": "I am Steady. " * 500_000}], max_length=50).train
    assert example.input_ids.tolist() == tokenizer.encode("I am Steady. " * 50)[:50]


def test_the_first_twenty_and_the_total(tokenizer, tmp_path):
    path = tmp_path / "rows.jsonl"
    report = message(tokenizer, path, f"{GOOD}\n{{broken\n" * 25).splitlines()
    assert "25 bad rows out of 50" in report[0]
    assert [line.split(":")[0] for line in report[1:21]] == [f"  {path}, line {2 * n}" for n in range(1, 21)]
    assert report[21] == "  ... and 5 more"


def test_skipping(prepare_rows, caplog):
    rows = [chat("q", "a"), {"foo": 1}, chat("q", "b")]
    first, second = dump(prepare_rows(rows[::2]).train)
    prepared = prepare_rows(rows, skip_bad_rows=True)
    assert dump(prepared.train) == [first, (2, *second[1:])]
    assert prepared.summary.counts["bad"] == 1
    assert "line 2: no known shape" in caplog.text
    with pytest.raises(UserError, match="1 bad row out of 3"):
        prepare_rows(rows)
    with pytest.raises(UserError, match="1 bad row out of 1"):
        prepare_rows(rows[1:2], skip_bad_rows=True)


def test_bad_evaluation_rows_and_missing_sources(prepare_rows, tokenizer, tmp_path):
    with pytest.raises(UserError, match="The evaluation data has 1 bad row"):
        prepare_rows([chat("q", "a")], eval_data_path=write_rows(tmp_path / "eval.jsonl", [chat("q")]))
    with pytest.raises(UserError, match="does not exist"):
        prepare_files(tokenizer, tmp_path / "missing.json")
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match="holds no data files"):
        prepare_files(tokenizer, tmp_path / "empty")
    with pytest.raises(UserError, match="Cannot load the train split"):
        prepare_files(tokenizer, (), dataset_name=tmp_path / "empty")
