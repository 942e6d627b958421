"""The built-in chatml: tools, calls, results and reasoning, against Qwen's published templates."""

import json
import sys

import pytest

from tests.support.commands import shell
from tests.support.other_tools import OLD_RELEASES, old_transformers
from tests.support.rows import chat, learned, taught, turn
from tests.support.tokenizers import byte_level_tokenizer, trl_template
from tests.support.tool_chats import TALK, TOOLS, as_a_client_sends

ROW = {"messages": TALK, "tools": TOOLS}


@pytest.fixture(scope="module")
def tokenizer():
    return byte_level_tokenizer()


def rendered(tokenizer, template, messages, **options):
    return tokenizer.apply_chat_template(messages, TOOLS, chat_template=template, tokenize=False, **options)


@pytest.mark.parametrize(
    ("published", "messages"),
    [
        ("qwen3", TALK[:6]),  # It would drop the reasoning before a later question.
        ("qwen3", TALK[1:6]),
        ("qwen3_instruct_2507", [{k: v for k, v in each.items() if k != "reasoning_content"} for each in TALK]),
    ],
)
def test_it_writes_what_qwen_does(prepare_rows, tokenizer, published, messages):
    (example,) = prepare_rows([{"messages": messages, "tools": TOOLS}], tokenizer, template="chatml").train
    assert tokenizer.decode(example.input_ids) == rendered(tokenizer, trl_template(published).read_text(), messages)


def test_a_conversation_is_one_example_whose_answers_follow_a_clients_prompts(prepare_rows, tokenizer):
    prepared = prepare_rows([ROW], tokenizer, template="chatml")
    (example,) = prepared.train
    histories = [as_a_client_sends(TALK[:index]) for index, each in enumerate(TALK) if each["role"] == "assistant"]
    prompts = [rendered(tokenizer, prepared.chat_template, each, add_generation_prompt=True) for each in histories]
    assert [tokenizer.decode(prompt) for prompt, _ in taught(example)] == prompts
    assert learned(tokenizer, example)[1] == "<think>\nIt is dry there.\n</think>\n\nZürich.<|im_end|>"
    assert tokenizer.convert_ids_to_tokens(prepared.stop_token_ids) == ["<|im_end|>"]


def test_what_a_server_leaves_around_the_parts_of_an_answer_changes_no_prompt(prepare_rows, tokenizer):
    template = prepare_rows([ROW], tokenizer, template="chatml").chat_template
    parsed = TALK[2] | {"content": "\n\nLet me see.\n", "reasoning_content": "\nI need both.\n"}
    nulls = TALK[9] | {"reasoning_content": None, "tool_calls": None}
    assert rendered(tokenizer, template, [*TALK[:2], parsed, *TALK[3:9], nulls]) == rendered(tokenizer, template, TALK)


def test_rows_without_tools_or_reasoning_fields_are_plain_chatml(prepare_rows):
    """Tags that the data spells out stay tokens, even where the tokenizer calls them special."""
    tokenizer = byte_level_tokenizer(special=("<|im_start|>", "<|im_end|>", "<tool_call>", "</tool_call>"))
    messages = chat(" q\n", " <tool_call>{}</tool_call>\n", "r", "<think>why</think>a", system="")["messages"]
    messages.insert(3, turn("system", "Later."))
    (example,) = prepare_rows([{"messages": messages}], tokenizer, template="chatml").train
    text = "".join(f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>\n" for each in messages)
    assert example.input_ids.tolist() == tokenizer.encode(text)


def test_a_thought_gets_the_opening_tag_that_servers_look_for(prepare_rows, tokenizer):
    (example,) = prepare_rows([chat("q", "why\n</think>\n\na")], tokenizer, template="chatml").train
    assert learned(tokenizer, example) == ["<think>\nwhy\n</think>\n\na<|im_end|>"]


@pytest.mark.full
@pytest.mark.parametrize("release", OLD_RELEASES)
def test_older_transformers_render_the_same(prepare_rows, tokenizer, tmp_path, release):
    prepared = prepare_rows([ROW], tokenizer, template="chatml")
    tokenizer.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "given.json").write_text(json.dumps([prepared.chat_template, TOOLS, TALK, as_a_client_sends(TALK)]))
    script = """
import json, transformers
template, tools, *chats = json.load(open("given.json"))
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file="tokenizer.json", chat_template=template)
json.dump([tokenizer.apply_chat_template(chat, tools) for chat in chats], open("ids.json", "w"))
"""
    shell(sys.executable, "-c", script, cwd=tmp_path, PYTHONPATH=old_transformers(release))
    assert json.loads((tmp_path / "ids.json").read_text()) == [prepared.train[0].input_ids.tolist()] * 2


def test_a_result_that_has_its_tags_gets_no_second_pair(prepare_rows):
    def examples(result):
        messages = [turn("user", "q"), turn("assistant", "c"), turn("tool", result), turn("assistant", "a")]
        return [
            example.input_ids.tolist() for example in prepare_rows([{"messages": messages}], template="chatml").train
        ]

    assert examples("<tool_response>\n2\n</tool_response>\n") == examples("2")
