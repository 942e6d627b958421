"""The samples, saved as people save them, give the clean file's tokens."""

import csv
import gzip
import io
import json
from functools import partial

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from steadytune import UserError
from steadytune.data.read import json_rows
from steadytune.data.read.names import ReadOptions
from tests.support.rows import ADD, chat, dump, learned, prepare_files, turn, write_rows
from tests.support.tokenizers import SAMPLES, trl_template

TEXTS = {
    name: (SAMPLES / name).read_text("utf-8") for name in ("identity.json", "instructions.jsonl", "instructions.csv")
}
TASKS = [json.loads(line) for line in TEXTS["instructions.jsonl"].splitlines()]
HEADER = list(TASKS[0])
CELLS = [list(task.values()) for task in TASKS]


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def parquet(rows):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), file)
    return file.getvalue()


@pytest.fixture
def read(tmp_path, tokenizer):
    def run(content, **flags):
        (tmp_path / "data.txt").write_bytes(content.encode() if isinstance(content, str) else content)
        return dump(prepare_files(tokenizer, tmp_path / "data.txt", **flags).train)

    return run


@pytest.fixture(scope="module")
def clean(tokenizer):
    prepared = prepare_files(tokenizer, SAMPLES / "instructions.jsonl")
    assert [learned(tokenizer, example) for example in prepared.train] == [[task["output"] + "</s>"] for task in TASKS]
    return dump(prepared.train)


SAVINGS = {
    "utf-8 mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no last newline": lambda text: text.rstrip("\n"),
    "blank lines around": lambda text: f"\n \n{text}\n\n",
    "gzip": lambda text: gzip.compress(text.encode()),
    "zstd": lambda text: pa.compress(text.encode(), "zstd", asbytes=True),
    "gzip of utf-16": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("saving", SAVINGS)
def test_encodings_and_line_ends(read, name, saving):
    assert read(SAVINGS[saving](TEXTS[name])) == read(TEXTS[name])


LAYOUTS = {
    "csv sample": TEXTS["instructions.csv"],
    "spreadsheet": table([HEADER, *CELLS]),
    "all quoted": table([HEADER, *CELLS], quoting=csv.QUOTE_ALL),
    "semicolons": table([HEADER, *CELLS], delimiter=";"),
    "tabs": table([HEADER, *CELLS], delimiter="\t"),
    "sep line": "sep=;\r\n" + table([HEADER, *CELLS], delimiter=";"),
    "title": table([["Training data, second draft", "", ""], [], HEADER, *CELLS]),
    "blank rows": table([HEADER, *(row for cells in CELLS for row in (cells, ["", "", ""], []))]),
    "header case": table([["Instruction", " INPUT", "Output "], *CELLS]),
    "index column": table([["", *HEADER], *([index, *cells] for index, cells in enumerate(CELLS))]),
    "other order": table([HEADER[::-1], *(cells[::-1] for cells in CELLS)]),
    "joined tables": table([HEADER, *CELLS[:5], HEADER, *CELLS[5:]]),
    "array": json.dumps(TASKS),
    "indented array": json.dumps(TASKS, indent=2, ensure_ascii=False),
    "indented objects": "\n".join(json.dumps(task, indent=2) for task in TASKS),
    "joined with marks": "\ufeff" + lines(TASKS[:5]) + "\n\ufeff" + lines(TASKS[5:]),
    "empty rows": lines(row for task in TASKS for row in (task, {}, dict.fromkeys(task))),
    "mixed unused types": lines(
        {"id": [index, str(index), {"a": 1}][index % 3], **task} for index, task in enumerate(TASKS)
    ),
    "under a key": json.dumps({"version": 1, "tags": ["a"], "data": TASKS, "about": {"size": 16}}),
    "under a key, indented": json.dumps({"instances": TASKS}, indent=2),
    "zstd of parquet": pa.compress(parquet(TASKS), "zstd", asbytes=True),
    "parquet": parquet(TASKS),
    "gzipped parquet": gzip.compress(parquet(TASKS)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(read, clean, layout):
    assert read(LAYOUTS[layout]) == clean


@pytest.mark.parametrize("answer", ["007", "1.50", "1e3", "NA", "null", "TRUE", "2024-01-02", "  padded ", "a\u2028b"])
def test_a_cell_is_never_retyped_or_trimmed(read, answer):
    assert read(table([["prompt", "completion"], ["q", answer]])) == read(
        lines([{"prompt": "q", "completion": answer}])
    )


@pytest.mark.parametrize("number", ["1.50", "1e3", "12345678901234567890"])
def test_a_json_number_keeps_its_spelling(read, number):
    assert read(f'{{"prompt": "q", "completion": {number}}}') == read(lines([{"prompt": "q", "completion": number}]))


def test_brackets_and_commas_in_a_string_end_no_row(read):
    rows = [{"id": -1.5e10, "ok": True, "prompt": 'q "\\ 🙂 ]},', "completion": 12345}] * 3
    assert read(json.dumps(rows, indent=1)) == read(json.dumps({"data": rows})) == read(lines(rows))


def test_rows_under_a_key_may_together_be_longer_than_a_row(monkeypatch):
    for limit in range(2000, 2040):  # The file's start, which tells it from JSON Lines, then ends in any token.
        monkeypatch.setattr(json_rows, "MAX_ROW_CHARS", limit)
        text = json.dumps({"ok": [True, None, -1.5e10, "é"] * 200, "data": TASKS})
        assert len(list(json_rows.read_json(partial(io.StringIO, text), "file", text, ReadOptions()))) == len(TASKS)


def calling(**arguments):
    call = {"function": {"name": "add", "arguments": arguments}}
    return {"messages": [turn("user", "q"), turn("assistant", "", tool_calls=[call])], "tools": json.dumps([ADD])}


def test_parquet_does_not_lend_one_call_anothers_arguments(read):
    rows = [calling(a=1), calling(b="x")]
    assert pa.Table.from_pylist(rows).to_pylist() != rows  # Arrow fills in nulls.
    assert read(parquet(rows), template=trl_template("qwen2_5")) == read(lines(rows), template=trl_template("qwen2_5"))


def test_several_files_and_a_folder(tmp_path, tokenizer, clean):
    (tmp_path / "b").mkdir()
    first, second = write_rows(tmp_path / "a.jsonl", TASKS[:5]), tmp_path / "b" / "rest.CSV.gz"
    second.write_bytes(gzip.compress(table([HEADER, *CELLS[5:]]).encode()))
    (tmp_path / "README.md").write_text("Not data.")
    (tmp_path / "._a.jsonl").write_bytes(b"\0\5")
    assert dump(prepare_files(tokenizer, (first, second)).train) == clean
    assert dump(prepare_files(tokenizer, tmp_path).train) == clean


@pytest.mark.parametrize("saved", [False, True])
def test_a_datasets_name(read, tmp_path, tokenizer, saved):
    rows, folder = [chat("q", "a"), calling(a=1), calling(b="x")], tmp_path / "set"
    folder.mkdir()
    write_rows(folder / "train.jsonl", rows)
    if saved:
        datasets.load_dataset(str(folder), cache_dir=tmp_path).save_to_disk(folder := tmp_path / "saved")
    flags = {"template": trl_template("qwen2_5"), "cache_dir": tmp_path / "cache"}
    assert dump(prepare_files(tokenizer, (), dataset_name=folder, **flags).train) == read(lines(rows), **flags)


def test_conversations_as_bare_lists(read):
    rows = [chat("q", "a"), chat("q", "b")]
    lists = [row["messages"] for row in rows]
    indented = "\n".join(json.dumps(messages, indent=1) for messages in lists)
    for content in (lines(lists), json.dumps(lists), indented, json.dumps({"data": lists})):
        assert read(content) == read(lines(rows))


def test_an_array_in_a_row_is_not_taken_for_the_rows(read):
    row = {"passages": [{"text": "Unused."}], "question": "q", "answer": "a"}
    assert read(lines([row])) == read(lines([{"question": "q", "answer": "a"}]))


def test_messages_in_cells(read):
    question, answer = chat("q", "a")["messages"]
    cells = [[json.dumps([question]), json.dumps([answer])], [json.dumps([question]), "a"], ["q", json.dumps([answer])]]
    assert read(table([["prompt", "completion"], *cells])) == read(lines([chat("q", "a")] * 3))


def test_columns_name_a_tables_header(read, clean):
    assert read(table([["Task", "input", "Result"], *CELLS]), columns=("instruction=task", "output=result")) == clean


@pytest.mark.parametrize("delimiter", "\t,")
def test_a_quote_that_runs_over_rows_stops_the_run_until_a_flag_says_what_it_is(read, delimiter):
    read(table([["prompt", "completion"], ["q", "Yes, one.\nNo, two.\nWell, three."]], delimiter=delimiter))
    rows = [("The sign?", '"Mind the step'), ("A fruit?", "A pear."), ("A foot?", '12"')]
    text = "\n".join(map(delimiter.join, [("prompt", "completion"), *rows]))
    with pytest.raises(UserError, match=r"line 2: a quoted cell runs on to line 4.*--csv_quotes"):
        read(text, skip_bad_rows=True)
    assert read(text, csv_quotes="text") == read(lines({"prompt": one, "completion": other} for one, other in rows))
    assert read(text, csv_quotes="cells") == read(lines([{"prompt": "The sign?", "completion": text.split('"')[1]}]))


def test_columns_reach_into_a_cell_of_json(read):
    text = table([["question", "info"], ["q", json.dumps({"answer": "a"})]])
    assert read(text, columns="output=info.answer") == read(lines([{"question": "q", "output": "a"}]))
