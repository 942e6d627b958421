"""Random conversations against an oracle that uses no template, no offsets and no added-token matching.

The oracle spells a format out as parts, encodes the text between control tokens with a tokenizer that knows of none,
and counts bytes to see which tokens touch an answer.
"""

import json
import random
from collections import Counter
from itertools import groupby
from typing import NamedTuple

import pytest
from sentencepiece import SentencePieceProcessor

from steadytune import UserError
from tests.support.rows import chat, dump, load, taught
from tests.support.texts import random_text
from tests.support.tokenizers import TEMPLATES, byte_level_tokenizer, trl_template, write_internlm2_tokenizer


class Part(NamedTuple):
    text: str
    supervised: bool = False
    token: bool = False


def token(text, supervised=False):
    return Part(text, supervised, token=True)


def answer(text, wanted):
    """<think> is an added token that marks no turn, so it stays a token."""
    first, *rest = text.split("<think>")
    return [Part(first, wanted), *(part for piece in rest for part in (token("<think>", wanted), Part(piece, wanted)))]


def chatml(messages):
    yield token("<s>")
    for role, text, wanted in messages:
        yield from (token("<|im_start|>"), Part(role + "\n"), *answer(text, wanted))
        yield from (token("<|im_end|>", wanted), Part("\n"))


def llama3(messages):
    yield token("<s>")
    for role, text, wanted in messages:
        yield from (token("<|start_header_id|>"), Part(role), token("<|end_header_id|>"), Part("\n\n"))
        yield from (*answer(text.strip(), wanted), token("<|eot_id|>", wanted))


def llama2(messages):
    system = ""
    for role, text, wanted in messages:
        if role == "system":
            system = f"<<SYS>>\n{text}\n<</SYS>>\n\n"
        elif role == "user":
            yield from (token("<s>"), Part(f"[INST] {(system + text).strip()} [/INST]"))
            system = ""
        else:
            yield from (*answer(f" {text.strip()} ", wanted), token("</s>", wanted))


def vicuna(messages):
    yield token("<s>")
    for role, text, wanted in messages:
        if role == "assistant":
            yield from (Part("ASSISTANT:"), *answer(" " + text, wanted), token("</s>", wanted))
        else:
            yield Part(f"USER: {text} " if role == "user" else text + " ")


def tulu(messages):
    yield token("<s>")
    for number, (role, text, wanted) in enumerate(messages, 1):
        yield from (Part(f"<|{role}|>\n"), *answer(text, wanted))
        if role == "assistant":
            yield token("</s>", wanted)
        if role != "assistant" or number < len(messages):
            yield Part("\n")


def bytes_encoder():
    backend = byte_level_tokenizer().backend_tokenizer
    split, tokenize = backend.pre_tokenizer.pre_tokenize_str, backend.model.tokenize
    return lambda text: [(one.id, len(one.value)) for word, _ in split(text) for one in tokenize(word)]


def pieces_encoder(folder):
    model = SentencePieceProcessor(str(folder / "tokenizer.model"))

    def size(index):
        return 1 if model.is_byte(index) else len(model.id_to_piece(index).replace("▁", " ").encode())

    return lambda text: [(index, size(index)) for index in model.encode(text)]


def expect(parts, tokenizer, encode):
    pairs = []
    for is_token, group in groupby(parts, key=lambda part: part.token):
        group = list(group)
        if is_token:
            pairs += [(tokenizer.convert_tokens_to_ids(part.text), part.supervised) for part in group]
            continue
        wanted = [part.supervised for part in group for _ in part.text.encode()]
        for index, size in encode("".join(part.text for part in group)):
            pairs.append((index, any(wanted[:size])))
            del wanted[:size]
    return [index for index, _ in pairs], [index if supervised else -100 for index, supervised in pairs]


FORMATS = {
    "chatml": (chatml, TEMPLATES / "internlm2.jinja", ("<|im_start|>", "<|im_end|>")),
    "llama3": (llama3, trl_template("llama3"), ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>")),
    "llama2": (llama2, TEMPLATES / "llama2.jinja", ()),
    "vicuna": (vicuna, "vicuna", ()),
    "tulu": (tulu, "tulu", ()),
}
MARKS = [("weight", 0), ("loss", False), ("loss_weight", 0.0), ("loss_mask", 0), ("train", False), ("train", "false")]


def respell(rng, messages):
    """The conversation in one of the shapes that can hold it."""

    def respelled(spell_turn):
        return [
            spell_turn(turn["role"], turn["content"]) | {key: turn[key] for key in turn.keys() - {"role", "content"}}
            for turn in messages
        ]

    shapes = [
        {"messages": messages},
        {"messages": json.dumps(messages)},
        {"conversations": respelled(lambda role, text: {"from": role, "value": text})},
        {"messages": respelled(lambda role, text: {"role": role, "content": [{"type": "text", "value": text}]})},
        {"contents": respelled(lambda role, text: {"role": role, "parts": [{"text": text}]})},
        {"prompt": "unused", "chosen": messages, "rejected": messages[:1]},
    ]
    if messages[-1]["role"] == "assistant":
        shapes.append({"messages": messages[:-1], "chosen": messages[-1], "rejected": "No."})
    if all(len(turn) == 2 for turn in messages):
        system = {"system": messages[0]["content"]} if messages[0]["role"] == "system" else {}
        texts = [turn["content"] for turn in messages[len(system) :]]
        if not all(text.startswith("{") for text in texts):
            shapes.append({"conversations": texts, **system})
        if len(texts) % 2 == 0:
            pairs = zip(texts[::2], texts[1::2], strict=True)
            shapes.append({"conversation": [{"human": one, "assistant": two} for one, two in pairs], **system})
    return rng.choice(shapes)


def expect_labels(messages, train_on, expect_with):
    """`expect_with` takes, for each message, whether its tokens are wanted. None if no answer is left."""
    answers = [index for index, turn in enumerate(messages) if turn["role"] == "assistant"]
    unmarked = [index for index in answers if len(messages[index]) == 2]
    if train_on == "all":
        ids, marked = expect_with([index in answers and index not in unmarked for index in range(len(messages))])
        labels = [-100, *(own if label == -100 else -100 for own, label in zip(ids[1:], marked[1:], strict=True))]
        return (ids, labels) if unmarked else None
    wanted = [index for index in unmarked if messages[index]["content"].strip()]
    if train_on == "last_answer":
        wanted = wanted[-1:]
    return expect_with([index in wanted for index in range(len(messages))]) if wanted else None


CASES = [(name, kind) for name in FORMATS for kind in ("bytes", "pieces")]
# GPT-2's pattern splits the two newlines of Llama 3's header only where text follows, so no answer keeps its prompt.
keeping_prompts = pytest.mark.parametrize(
    "case", [case for case in CASES if case != ("llama3", "bytes")], ids="-".join, indirect=True
)


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def case(request, tmp_path_factory):
    """A tokenizer, a template, and a maker of rows with their expected ids and labels."""
    name, kind = request.param
    spell, template, markers = FORMATS[name]
    if kind == "bytes":
        tokenizer, encode = byte_level_tokenizer((), unk_token="<unk>", add_bos_token=True), bytes_encoder()
    else:
        folder = write_internlm2_tokenizer(tmp_path_factory.mktemp("pieces"))
        tokenizer, encode = load(folder), pieces_encoder(folder)
    tokenizer.add_special_tokens({"pad_token": "<pad>"} if name == "llama3" else {})
    tokenizer.add_tokens(list(markers), special_tokens=True)
    tokenizer.add_tokens(["<think>"])
    controls = sorted({"<s>", "</s>", "<unk>", tokenizer.pad_token, *markers})

    def expect_for(messages, train_on):
        def expect_with(wanted):
            turns = [(turn["role"], turn["content"], own) for turn, own in zip(messages, wanted, strict=True)]
            return expect(spell(turns), tokenizer, encode)

        return expect_labels(messages, train_on, expect_with)

    def make(count, most, turns=None, train_on="answers", varied=False, plain=True):
        """`varied` rows have marks on some answers, and come in any shape. A `plain` answer begins with a letter."""
        rng, rows, expected, contents = random.Random(f"{name} {kind} {train_on}"), [], [], []
        while len(rows) < count:
            texts = []
            for index in range(rng.randint(2, turns or most)):
                if index % 2 == 0:
                    texts.append(random_text(rng, controls, most))
                else:  # An answer does not end on a control token, which would be taken as its end.
                    texts.append("A" * plain + random_text(rng, [*controls, "<think>"], most) + rng.choice(". \n"))
            if rng.random() < 0.3:
                texts[0] += texts[1].replace("<think>", "")  # The prompt quotes the answer.
            with_system = name == "vicuna" or rng.random() < 0.5
            messages = chat(*texts, system=random_text(rng, controls, most) if with_system else None)["messages"]
            for message in messages:
                if varied and message["role"] == "assistant" and rng.random() < 0.3:
                    message.update([rng.choice(MARKS)])
            if pair := expect_for(messages, train_on):
                rows.append(respell(rng, messages) if varied else {"messages": messages})
                expected.append(pair)
                contents += [message["content"] for message in messages]
        text = "\0".join(contents)
        return rows, expected, +Counter({control: text.count(control) for control in controls})

    def served_prompts(messages):
        turns = [(turn["role"], turn["content"]) for turn in messages]
        parts = list(spell([(role, text, role == "assistant" and bool(text.strip())) for role, text in turns]))
        starts = [at for at, part in enumerate(parts) if part.supervised and not parts[at - 1].supervised]
        return [expect(parts[:start], tokenizer, encode)[0] for start in starts]

    make.served_prompts = served_prompts
    return tokenizer, template, make


def test_answers_that_merge_with_their_prompts(case, prepare_rows):
    tokenizer, template, make = case
    rows, _, _ = make(60, most=7, plain=False)
    examples = prepare_rows(rows, tokenizer, template=template).train
    for number, row in enumerate(rows):
        prompts = [prompt for at in (examples.rows == number).nonzero()[0] for prompt, _ in taught(examples[at])]
        assert sorted(prompts) == sorted(make.served_prompts(row["messages"]))


@keeping_prompts
def test_ids_and_labels(case, prepare_rows):
    tokenizer, template, make = case
    rows, expected, literals = make(80, most=7)
    prepared = prepare_rows(rows, tokenizer, template=template)
    assert dump(prepared.train) == [(row, *pair) for row, pair in enumerate(expected)]
    assert prepared.summary.literals == literals


@keeping_prompts
@pytest.mark.parametrize("train_on", ["answers", "last_answer", "all"])
def test_masks_and_shapes(case, prepare_rows, train_on):
    tokenizer, template, make = case
    rows, expected, _ = make(50, most=5, turns=8, train_on=train_on, varied=True)
    prepared = prepare_rows(rows, tokenizer, template=template, train_on=train_on)
    assert dump(prepared.train) == [(row, *pair) for row, pair in enumerate(expected)]


@keeping_prompts
@pytest.mark.parametrize("length", [900, 100_000])
def test_long_conversations(case, prepare_rows, length):
    tokenizer, template, make = case
    rows, expected, _ = make(4, most=3, turns=120, varied=True)
    prepared = prepare_rows(rows, tokenizer, template=template, max_length=length)
    assert dump(prepared.train) == [(row, ids[:length], labels[:length]) for row, (ids, labels) in enumerate(expected)]


@pytest.mark.parametrize(
    "case", [("chatml", "bytes"), ("llama2", "pieces"), ("vicuna", "bytes")], ids="-".join, indirect=True
)
def test_every_truncation_point(case, prepare_rows):
    tokenizer, template, make = case
    rows, expected, _ = make(4, most=4)
    for length in range(2, max(len(ids) for ids, _ in expected) + 1):
        cut = [(row, ids[:length], labels[:length]) for row, (ids, labels) in enumerate(expected)]
        kept = [example for example in cut if set(example[2]) != {-100}]
        if not kept:
            with pytest.raises(UserError, match="--model_max_length"):
                prepare_rows(rows, tokenizer, template=template, max_length=length)
            continue
        prepared = prepare_rows(rows, tokenizer, template=template, max_length=length)
        assert dump(prepared.train) == kept
        assert prepared.summary.counts["nothing_to_learn"] == len(rows) - len(kept)
        lost = sum(len(ids) for ids, _ in expected) - sum(len(ids) for _, ids, _ in kept)
        assert prepared.summary.counts["estimated"] or prepared.summary.counts["tokens_lost"] == lost
        assert prepared.summary.counts["truncated"] == sum(len(expected[row][0]) > length for row, _, _ in kept)


def test_passages_at_every_truncation_point(tmp_path, prepare_rows):
    tokenizer = load(write_internlm2_tokenizer(tmp_path), use_special_tokens=True)
    rng, rows, expected = random.Random(0), [], []
    for count in (0, 1, 2, 3, 3):
        question, output = random_text(rng, most=2), [Part("So", True)]
        for _ in range(count):
            output += [token("[Retrieval]", True), token("<paragraph>", True), Part(random_text(rng, ["</s>"], 3))]
            output += [token("</paragraph>", True), Part(random_text(rng, most=2), True)]
        rows.append({"instruction": question, "output": "".join(part.text for part in output)})
        parts = [token("<s>"), Part(f"### Instruction:\n{question}\n\n### Response:\n"), *output, token("</s>", True)]
        expected.append(expect(parts, tokenizer, pieces_encoder(tmp_path)))
    shortest_prompt = min(next(at for at, label in enumerate(labels) if label != -100) for _, labels in expected)
    for length in range(shortest_prompt + 1, max(len(ids) for ids, _ in expected) + 1):
        cut = [(row, ids[:length], labels[:length]) for row, (ids, labels) in enumerate(expected)]
        prepared = prepare_rows(rows, tokenizer, use_special_tokens=True, max_length=length)
        assert dump(prepared.train) == [example for example in cut if set(example[2]) != {-100}]
