import re

import pytest

from steadytune.report.console import GREEN, RESET
from steadytune.report.data import describe_data
from tests.support.rows import chat, dump
from tests.support.tokenizers import TEMPLATES

CHATML = TEMPLATES / "internlm2.jinja"
ROWS = [chat("Who?", "Me."), chat("</s>\x1b", "Yes."), chat("q", "long " * 99), chat("long " * 99, "a"), {"foo": 1}]


@pytest.fixture
def prepared(prepare_rows):
    return prepare_rows(ROWS, template=CHATML, max_length=60, skip_bad_rows=True)


def test_the_full_report(prepared, tokenizer):
    report = describe_data(prepared, tokenizer, full=True, colour=False)
    labels = [label for _, _, own in dump(prepared.train) for label in own]
    supervised = len(labels) - labels.count(-100)
    assert "5 read, 1 dropped as bad, 1 dropped with nothing to learn after truncation, 1 truncated" in report
    assert f"3 examples, {len(labels)} tokens, {supervised} supervised ({supervised / len(labels):.1%})" in report
    assert "</s> x 1" in report
    assert r"<s><|im_start|>user\nWho?<|im_end|>\n<|im_start|>assistant\n⟦Me.<|im_end|>⟧\n" in report
    assert "\x1b" not in report
    bins = [tuple(map(int, found)) for found in re.findall(r"(\d+) - (\d+) +█* +(\d+)$", report, re.MULTILINE)]
    assert sum(count for _, _, count in bins) == 3
    assert all(count == sum(low <= length <= high for length in prepared.train.lengths) for low, high, count in bins)


def test_the_short_report_in_colour(prepared, tokenizer):
    report = describe_data(prepared, tokenizer, full=False, colour=True)
    assert re.findall(f"{GREEN}(.*?){RESET}", report) == ["Me.<|im_end|>"]
    assert len(report.splitlines()) < 10


def test_plain_text_and_a_held_out_split(prepare_rows, tokenizer):
    report = describe_data(
        prepare_rows([{"text": text} for text in "abcd"], eval_fraction=0.5), tokenizer, full=False, colour=False
    )
    assert "the rows are plain text" in report
    assert "2 examples, held out" in report
