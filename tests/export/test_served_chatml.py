"""A model that was trained with the built-in chatml, in llama.cpp's server and in Ollama."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import steadytune
from tests.served_calls import constrained_calls, count_calls, written_calls
from tests.support.gguf_files import convert, llama_server, ollama_server
from tests.support.rows import prepare_files, taught, turn, write_rows
from tests.support.runs import ROOT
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
        per_device_train_batch_size=1,
        max_steps=20,
        save_strategy="no",
    )
    steadytune.train(config)
    return folder / "out" / "merged"


@pytest.fixture(scope="module")
def gguf(merged):
    return convert(merged, merged.parent / "model.gguf")


@pytest.fixture(scope="module")
def ask(gguf):
    with llama_server(gguf) as ask:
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


def in_ollamas_form(messages):
    return [message | {"thinking": message.get("reasoning_content", "")} for message in messages]


def test_the_modelfile_gives_ollama_the_prompts_of_training_and_its_calls_come_back(merged, gguf):
    tokenizer = AutoTokenizer.from_pretrained(merged)

    def trained(messages, tools=TOOLS):
        return tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True, tokenize=False)

    with ollama_server(Path(shutil.copy(ROOT / "examples" / "Modelfile", gguf.parent)), "mine") as ask:

        def chat(messages, tools=TOOLS, **more):
            options = {"temperature": 0, "num_predict": 100, "num_thread": 1}
            return ask("/api/chat", model="mine", messages=messages, tools=tools, options=options, stream=False, **more)

        def prompt(messages, tools=TOOLS):
            return chat(messages, tools, _debug_render_only=True)["_debug_info"]["rendered_template"]

        nested = {"type": "function", "function": {"name": "note", "arguments": {"a": [1, {"b": 'x,y:"\\u003c\\'}]}}}
        bare = {"type": "function", "function": {"name": "now", "arguments": {}}}
        odd = [TALK[1], turn("assistant", " \n", tool_calls=[nested, bare]), turn("tool", "<tool_response>1\n")]
        for messages in (TALK[:2], TALK[:5], TALK[:-1], TALK[1:-1], odd):
            for tools in (TOOLS, None):
                assert prompt(in_ollamas_form(messages), tools) == trained(messages, tools)

        question, _, result, _ = expected = lesson("Madrid")
        response = chat([question])
        assert response["prompt_eval_count"] == len(tokenizer.encode(trained([question]), add_special_tokens=False))
        first = response["message"]
        (made,) = first["tool_calls"]
        assert (made["function"]["name"], made["function"]["arguments"]) == ("weather", {"city": "Madrid"})
        assert first["thinking"].strip() == "I must look it up." and not first["content"]

        assert prompt([question, first, result]) == trained(expected[:3])
        second = chat([question, first, result])["message"]
        assert (second["thinking"].strip(), second["content"]) == ("Now I know.", "It is sunny in Madrid.")


def test_eval_counts_the_calls_that_the_server_gets_right(ask, merged):
    def row(question, city):
        made = json.dumps({"name": "weather", "arguments": {"city": city}})
        turns = [{"from": "human", "value": question}, {"from": "function_call", "value": made}]
        return {"conversations": turns, "tools": json.dumps([TOOLS[0]["function"]])}

    rows = [row("How is the weather in Madrid?", "Madrid"), row("How is the weather in Bombay?", "Mumbai")]
    (result,) = steadytune.evaluate(merged.parent, rows=rows, max_new_tokens=48)
    for calls_of in (written_calls, constrained_calls):
        assert (result["calls"], result["right_calls"]) == count_calls(ask, rows, calls_of) == (2, 1)
