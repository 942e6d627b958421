"""`steadytune chat` on an export."""

import io
from dataclasses import replace

import pytest

import steadytune
from steadytune.cli import main
from steadytune.model.generation import Answer, Generator
from tests.support.rows import chat, write_rows
from tests.support.runs import write_model
from tests.support.tokenizers import byte_level_tokenizer


def test_chat_expands_home_and_keeps_escape_sequences_off_the_terminal(config, tmp_path, monkeypatch, capsys):
    steadytune.train(replace(config, max_steps=1, use_lora=True, use_special_tokens=True))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("sys.stdin", io.StringIO("Who are you?\n"))
    monkeypatch.setattr(Generator, "decode_answer", lambda *_: Answer("I am\n\x1b]0;title\x07 Steady", True))
    capsys.readouterr()
    assert main(["chat", "~/out", "--max_new_tokens", "2"]) == 0
    assert capsys.readouterr().out == "I am\n\\x1b]0;title\\x07 Steady\n"
    assert main(["chat", "~no-such-user/out"]) == 2


SWITCHED = (
    "{{ tone }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}{# <think></think> #}"
)
TAGS = ("<|im_start|>", "<|im_end|>", "<think>", "</think>")


@pytest.fixture
def prompts(monkeypatch):
    """The text of every prompt that a model is given."""
    seen, generate = [], Generator.generate

    def recorded(writer, batch, *others, **options):
        seen.extend(map(writer.tokenizer.decode, batch))
        return generate(writer, batch, *others, **options)

    monkeypatch.setattr(Generator, "generate", recorded)
    return seen


def test_samples_and_the_chat_are_prompted_as_the_rows_were(config, tmp_path, monkeypatch, prompts):
    tokenizer = byte_level_tokenizer(TAGS, chat_template=SWITCHED)
    rows = write_rows(tmp_path / "rows.jsonl", [chat(question, "b", system="Be brief.") for question in "acd"])
    monkeypatch.setattr(Generator, "decode_answer", lambda *_: Answer("<think>Hm.</think> Yes.", True))
    flags = {"sample_prompts": "hi", "sample_max_new_tokens": 1, "chat_template_kwargs": {"tone": "dry"}}
    model = write_model(tmp_path / "model", tokenizer=tokenizer)
    steadytune.train(
        replace(config, model_name_or_path=model, data_path=rows, max_steps=1, use_lora=True, merge_lora=True, **flags)
    )
    question = "<|im_start|>user\nhi<|im_end|><|im_start|>assistant\n"
    first = f"dry<|im_start|>system\nBe brief.<|im_end|>{question}"
    assert set(prompts) == {first}

    def prompts_of_chat(folder, *words):
        prompts.clear()
        monkeypatch.setattr("sys.stdin", io.StringIO("hi\nhi\n"))
        assert main(["chat", str(folder), "--max_new_tokens", "1", *words]) == 0
        return prompts

    assert prompts_of_chat(tmp_path / "out" / "merged") == [first, f"{first}Yes.<|im_end|>{question}"]
    own = prompts_of_chat(tmp_path / "out", "--system", "", "--chat_template_kwargs", '{"tone": "warm"}')
    assert own[0] == f"warm{question}"


@pytest.mark.parametrize("answer", ['Use split("</think>")[-1].', '<think>\nHm.\n</think>\n\nUse "</think>".'])
def test_an_earlier_answer_goes_back_as_chatml_taught_it(config, tmp_path, monkeypatch, prompts, answer):
    model = write_model(tmp_path / "model", tokenizer=byte_level_tokenizer(TAGS))
    steadytune.train(replace(config, model_name_or_path=model, max_steps=1, template="chatml"))
    monkeypatch.setattr(Generator, "decode_answer", lambda *_: Answer(answer, True))
    monkeypatch.setattr("sys.stdin", io.StringIO("hi\nhi\n"))
    assert main(["chat", str(config.output_dir), "--max_new_tokens", "1"]) == 0
    assert prompts[1].startswith(f"{prompts[0]}{answer}<|im_end|>")
