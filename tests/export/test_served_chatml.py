"""A model that was trained with the built-in chatml, in llama.cpp's server."""

import json

import pytest
from transformers import AutoTokenizer

import steadytune
from tests.support.gguf_files import convert, llama_server
from tests.support.rows import prepare_files, taught, turn, write_rows
from tests.support.tool_chats import TALK, TOOLS, as_a_client_sends, call

pytestmark = pytest.mark.full

CITIES = ("Paris", "Lima", "Cairo", "Delhi", "Rome", "Quito", "Perth", "Hanoi")


def lesson(city):
    return [
        turn("user", f"How is the weather in {city}?"),
        turn("assistant", "", reasoning_content="I must look it up.", tool_calls=[call(city)]),
        turn("tool", "sunny"),
        turn("assistant", f"It is sunny in {city}.", reasoning_content="Now I know."),
    ]


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chatml")
    rows = [{"messages": lesson(city), "tools": TOOLS} for city in CITIES]
    config = steadytune.Config(
        model_name_or_path="HuggingFaceTB/SmolLM2-135M-Instruct",
        data_path=write_rows(folder / "rows.jsonl", rows),
        output_dir=folder / "out",
        template="chatml",
        use_lora=True,
        bf16=True,
        merge_lora=True,
        learning_rate=2e-3,
        per_device_train_batch_size=2,
        max_steps=20,
        save_strategy="no",
    )
    steadytune.train(config)
    return folder / "out" / "merged"


@pytest.fixture(scope="module")
def ask(merged):
    with llama_server(convert(merged, merged.parent / "model.gguf")) as ask:
        yield ask


@pytest.mark.parametrize("messages", [TALK, TALK[1:]], ids=["system", "no_system"])
def test_the_servers_prompts_are_those_of_training(ask, merged, tmp_path, messages):
    tokenizer = AutoTokenizer.from_pretrained(merged)
    path = write_rows(tmp_path / "rows.jsonl", [{"messages": messages, "tools": TOOLS}])
    (example,) = prepare_files(tokenizer, path, template="chatml").train
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    for index, (ids, _) in zip(answers, taught(example), strict=True):
        prompt = ask("/apply-template", messages=as_a_client_sends(messages[:index]), tools=TOOLS)["prompt"]
        assert prompt == tokenizer.decode(ids)
        assert ask("/tokenize", content=prompt, add_special=True)["tokens"] == ids


def test_calls_and_reasoning_are_parsed_and_can_be_sent_back(ask, merged):
    def reply(messages):
        response = ask("/v1/chat/completions", messages=messages, tools=TOOLS, temperature=0, max_tokens=100)
        return response["choices"][0]["message"]

    question, _, result, _ = expected = lesson("Madrid")  # It was not trained on.
    first = reply([question])
    (made,) = first["tool_calls"]
    assert (made["function"]["name"], json.loads(made["function"]["arguments"])) == ("weather", {"city": "Madrid"})
    assert first["reasoning_content"].strip() == "I must look it up." and not first["content"]

    history = [question, first, result | {"tool_call_id": made["id"]}]
    tokenizer = AutoTokenizer.from_pretrained(merged)
    trained = tokenizer.apply_chat_template(expected[:3], TOOLS, add_generation_prompt=True, tokenize=False)
    assert ask("/apply-template", messages=history, tools=TOOLS)["prompt"] == trained
    second = reply(history)
    assert (second["reasoning_content"].strip(), second["content"]) == ("Now I know.", "It is sunny in Madrid.")
