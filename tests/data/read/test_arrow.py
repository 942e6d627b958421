"""Arrow files, and the numbers by which messages name rows that have no line."""

import gzip
import re

import datasets
import pyarrow as pa
import pytest

from steadytune import UserError
from steadytune.report.data import describe_data
from tests.support.rows import answers, chat, dump, place, prepare_files

ROWS = [chat("q", f"a{number}") for number in range(300)]


def arrow(rows, new_writer=pa.ipc.new_file):
    table, sink = pa.Table.from_pylist(rows), pa.BufferOutputStream()
    with new_writer(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("new_writer", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_arrow_is_read_by_its_content(prepare_rows, tokenizer, tmp_path, new_writer, compress):
    path, content = tmp_path / "rows.bin", compress(arrow(ROWS, new_writer))
    path.write_bytes(content)
    assert dump(prepare_files(tokenizer, path).train) == dump(prepare_rows(ROWS).train)
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(UserError, match="damaged or cut short"):
        prepare_files(tokenizer, path)


def test_arrow_in_a_folder_is_data_unless_it_is_a_copy_or_a_cache(tokenizer, tmp_path):
    folder = place(tmp_path / "data" / "a.jsonl", "a").parent
    for name in ("a.arrow", "b.feather", "cache-1f.arrow"):
        (folder / name).write_bytes(arrow([chat("q", name)]))
    loaded = datasets.Dataset.from_json(str(folder / "a.jsonl"), cache_dir=str(folder / "hf"))
    assert answers(tokenizer, prepare_files(tokenizer, folder).train) == ["a", "b.feather"]
    cache = loaded.cache_files[0]["filename"].rpartition("/")[0]
    assert answers(tokenizer, prepare_files(tokenizer, cache).train) == ["a"]


def test_an_error_and_the_examples_number_a_row_alike(tokenizer, tmp_path):
    path = tmp_path / "rows.arrow"
    path.write_bytes(arrow([chat("q", ""), *ROWS[:257], chat("q", ""), ROWS[0]]))
    with pytest.raises(UserError) as error:
        prepare_files(tokenizer, path)
    prepared = prepare_files(tokenizer, path, skip_bad_rows=True)
    named = set(map(int, re.findall(r"row (\d+) \(from 0\)", str(error.value))))
    assert named == set(range(260)) - set(prepared.train.rows.tolist()) == {0, 258}
    assert "rows count from 0" in describe_data(prepared, tokenizer, full=False, colour=False)
