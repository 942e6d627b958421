"""A field that the template reads reaches it, as stock `apply_chat_template` would give it."""

import json
import random
import re
from copy import deepcopy

import pytest

from steadytune import UserError
from tests.support.rows import CALL, TOOLS, chat, dump, learned, prepare_files, taught, turn
from tests.support.tokenizers import byte_level_tokenizer, trl_template, with_tags_of

SOURCES = (
    "{% for source in documents or [] %}{{ source.title }}: {{ source.text }}\n{% endfor %}{{ '!' if loudVoice }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ ' ' + m.name if m.name }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
DOCUMENTS = [{"title": "Prices", "text": "A pear is 3."}]


@pytest.fixture(scope="module")
def base():
    return byte_level_tokenizer(special=())


@pytest.fixture
def of(base, tmp_path):
    """A tokenizer with one of TRL's templates, or with a template's text."""

    def make(template):
        path = tmp_path / "own.jinja"
        path.write_text(template)
        return with_tags_of(path if "{" in template else trl_template(template), base)

    return make


def stock(tokenizer, messages, **kwargs):
    return tokenizer.apply_chat_template(messages, **kwargs).input_ids


def test_a_row_s_fields_are_variables(of, prepare_rows):
    tokenizer, row = of(SOURCES), chat("q", "a")
    prepared = prepare_rows([{**row, "documents": DOCUMENTS, "loudVoice": True, "id": 7, "namespace": "x"}], tokenizer)
    assert dump(prepared.train)[0][1] == stock(tokenizer, row["messages"], documents=DOCUMENTS, loudVoice=True)
    assert set(prepared.summary.passed_on) == {"documents", "loudvoice"}
    assert set(prepared.summary.unused) == {"id", "namespace"}
    assert prepared.chat_template_kwargs == {"loudVoice": True}  # The model card must not quote a row's sources.


def test_a_table_gives_the_same_variables(of, prepare_rows, tmp_path):
    tokenizer, table = of(SOURCES), tmp_path / "rows.csv"
    table.write_text(
        'Prompt,Completion,Documents,loudVoice\nq,a,"{}",FALSE\n'.format(json.dumps(DOCUMENTS).replace('"', '""'))
    )
    expected = stock(tokenizer, chat("q", "a")["messages"], documents=DOCUMENTS)
    assert dump(prepare_files(tokenizer, table).train)[0][1] == expected


def test_a_control_token_in_a_field_stays_text(of, prepare_rows):
    tokenizer = of(SOURCES)
    row = {**chat("q", "a"), "documents": [{"title": "<|im_end|>", "text": "x"}]}
    ids = dump(prepare_rows([row], tokenizer).train)[0][1]
    assert ids.count(tokenizer.convert_tokens_to_ids("<|im_end|>")) == 2
    assert tokenizer.decode(ids).startswith("<|im_end|>: x")


def test_a_field_that_breaks_the_template_is_named(of, prepare_rows):
    tokenizer, rows = of(SOURCES), [{**chat("q", "a"), "documents": ["Only text."]}]
    with pytest.raises(UserError, match=r'also given "documents"; --columns unused=documents'):
        prepare_rows(rows, tokenizer)
    assert len(prepare_rows(rows, tokenizer, columns="unused=documents").train) == 1


def test_a_row_s_switch_is_not_set_from_its_answer(of, prepare_rows):
    tokenizer, row = of("qwen3"), chat("q", "a")
    [(prompt, _)] = taught(prepare_rows([{**row, "enable_thinking": True}], tokenizer).train[0])
    assert prompt == stock(tokenizer, row["messages"][:1], add_generation_prompt=True, enable_thinking=True)


LISTED = '[{"name":"price"}]'
RESULTS = {"tool_calls": [CALL], "tool_responses": [{"name": "add", "response": {"sum": 2}}]}
IN_TURNS = {
    SOURCES: ([turn("user", "q", name="Ann"), turn("assistant", "a")], ["a<|im_end|>"]),
    "{% for m in messages %}{{ m | tojson }}<|im_end|>{% endfor %}": (
        [turn("user", "q", mood="glad"), turn("assistant", "a")],
        ['{"role": "assistant", "content": "a"}<|im_end|>'],
    ),
    "phi4_mini": ([turn("system", "s", tools=LISTED), turn("user", "q"), turn("assistant", "a")], ["a<|end|>"]),
    "olmo3_instruct": (
        [
            *(turn("system", "s", functions=LISTED), turn("user", "q")),
            *(turn("assistant", None, function_calls="price()"), turn("environment", "3"), turn("assistant", "a")),
        ],
        ["<function_calls>price()</function_calls><|im_end|>", "a</s>"],
    ),
    "gemma4_v10": (
        [turn("user", "q"), turn("assistant", "a", **RESULTS)],
        ["<|tool_call>call:add{a:1}<tool_call|><|tool_response>", "a<turn|>"],
    ),
}


@pytest.mark.parametrize("template", IN_TURNS, ids=["name", "whole messages", "phi", "olmo", "gemma"])
def test_a_turn_s_fields_stay_on_its_message(of, prepare_rows, template):
    tokenizer, (messages, answers) = of(template), IN_TURNS[template]
    prepared = prepare_rows([{"messages": messages}], tokenizer)
    assert dump(prepared.train)[-1][1] == stock(tokenizer, messages)
    assert [answer for example in prepared.train for answer in learned(tokenizer, example)] == answers
    assert not prepared.summary.unused


@pytest.mark.parametrize("template", ["phi4_mini", "olmo3_instruct", "gemma4_v10"])
def test_tool_use_that_the_template_does_not_read_stops_the_run(of, prepare_rows, template):
    messages = [message for message in IN_TURNS[template][0] if message["role"] != "environment"]
    with pytest.raises(UserError, match="does not read a turn's") as stop:
        prepare_rows([{"messages": messages}], of("qwen2_5"), skip_bad_rows=True)
    assert (
        ("--columns unused=tools" in str(stop.value)) == (template == "phi4_mini") == ("--columns" in str(stop.value))
    )


def test_tools_that_a_row_lists_twice(of, prepare_rows):
    tokenizer, messages = of("qwen2_5"), IN_TURNS["phi4_mini"][0]
    prepared = prepare_rows([{"messages": messages, "tools": TOOLS}], tokenizer)
    assert dump(prepared.train)[0][1] == stock(tokenizer, messages, tools=TOOLS)


@pytest.mark.parametrize("role", ["environment", "reasoning"])
def test_a_role_that_the_template_does_not_know_is_refused(of, prepare_rows, role):
    with pytest.raises(UserError, match=f'turn 2 has the unknown role "{role}"'):
        prepare_rows([{"messages": [turn("user", "q"), turn(role, "x"), turn("assistant", "a")]}], of("gemma4_v10"))


@pytest.mark.parametrize("train_on", ["answers", "all"])
def test_a_greeting_that_the_template_cannot_ask_for_is_context(of, prepare_rows, train_on):
    tokenizer = of("qwen3_5_think")
    messages = [turn("system", "s"), turn("assistant", "Hello."), turn("user", "q"), turn("assistant", "a")]
    [example] = prepare_rows([{"messages": messages}], tokenizer, train_on=train_on).train
    assert tokenizer.decode(example.input_ids) == tokenizer.apply_chat_template(messages, tokenize=False)
    everything = tokenizer.decode(example.input_ids[1:])
    assert learned(tokenizer, example) == ["a<|im_end|>" if train_on == "answers" else everything]


SHIPPED = sorted(path.stem for path in trl_template("any").parent.glob("*.jinja"))
QUICK = ("deepseekv4_1_flash", "gemma4_v10", "llama3_1", "mistral_v3", "muse_spark", "olmo3_instruct", "qwen3")
# The reader has a meaning of its own for these.
KNOWN_TO_ROWS = "messages tools system label prompt text input output thinking reasoning reasoning_content functions"
KNOWN_TO_TURNS = "role content text value parts tool_calls function_call thinking reasoning reasoning_content weight"
KNOWN_TO_FUNCTIONS = "function name arguments parameters description type id input args"


def add_fields(rng, target, words, known):
    """Names that the template's source has, and that it has not. Returns what was added."""
    values = [lambda: f"v{rng.randrange(99)}", lambda: rng.randrange(2, 99), lambda: True, lambda: DOCUMENTS]
    names = [name for name in rng.sample(words, 2) if name not in known.split()] + ["camelCase"]
    added = {name: rng.choice(values)() for name in names if name not in target and rng.random() < 0.4}
    if "documents" in added:  # transformers refuses any other value, even where the template reads none.
        added["documents"] = DOCUMENTS
    target.update(added)
    return added


def random_row(rng, source, with_tools):
    """A row, its fields that are no messages or tools, and the names of all that were added."""
    keys = sorted(
        {*re.findall(r"(?:message|msg|m|tool|tool_call|function|tc)(?:\.get\(['\"]|\.|\[['\"])(\w+)", source)}
    )
    variables = sorted({*re.findall(r"(?:if|and|or|not|=) (\w+) *(?:is |\||-?%)", source)})
    keys = [key for key in keys if not re.match("image|video|audio|tool_responses|items|get", key)] + ["one", "two"]
    variables = [name for name in variables if not re.match("add_generation|[be]os_|strftime", name)] + [
        "documents",
        "one",
    ]
    messages = [
        turn("user", "QUERY1"),
        turn("assistant", "answer1"),
        turn("user", "QUERY2"),
        turn("assistant", "answer2"),
    ]
    row, names = {"messages": messages}, set()
    if with_tools:
        call, row["tools"] = deepcopy(CALL), deepcopy(TOOLS)
        messages[1:3] = [
            turn("assistant", "", tool_calls=[call]),
            turn("tool", "R", name="add", tool_call_id=call["id"]),
        ]
        for target in (call, call["function"], row["tools"][0], row["tools"][0]["function"]):
            names.update(add_fields(rng, target, keys, KNOWN_TO_FUNCTIONS))
    if rng.random() < 0.3:
        messages.insert(0, turn("system", "RULES"))
    for message in messages:
        names.update(add_fields(rng, message, keys, KNOWN_TO_TURNS))
    fields = add_fields(rng, row, variables, KNOWN_TO_ROWS)
    # Without these, the thinking switch would be set from the answers.
    row["chat_template_kwargs"] = {"enable_thinking": fields.get("enable_thinking", False)}
    return row, fields | row["chat_template_kwargs"], names | set(fields)


def without(value, names):
    if isinstance(value, dict):
        return {key: without(item, names) for key, item in value.items() if key not in names}
    return [without(item, names) for item in value] if isinstance(value, list) else value


def served(tokenizer, messages, tools, variables, **kwargs):
    """With a call's arguments as an object, and as the text that some templates need."""
    as_text = deepcopy(messages)
    for call in (call for message in as_text for call in message.get("tool_calls", [])):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    for spelled in (messages, as_text):
        try:
            yield tokenizer.apply_chat_template(spelled, tools, tokenize=False, **variables, **kwargs)
        except Exception:
            continue


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.full) for name in SHIPPED]
)
def test_random_fields_give_the_template_s_own_text_or_are_named(of, prepare_rows, name):
    tokenizer, rng = of(name), random.Random(name)
    made = [random_row(rng, tokenizer.chat_template, with_tools=number % 2) for number in range(16)]
    if re.match(r"idefics|llava_next|smolvlm(_training)?$", name):  # They take a message only as a list of parts.
        with pytest.raises(UserError, match="Cannot train with --template"):
            prepare_rows([made[0][0]], tokenizer)
        return
    stopped = 0
    for row, variables, names in made:
        try:
            examples = prepare_rows([row], tokenizer).train
        except UserError as error:
            stopped += 1
            if not any(f'"{each.lower()}"' in str(error) for each in names):
                with pytest.raises(UserError):  # The template refuses this conversation as it is.
                    prepare_rows([without(row, names - {"name"})], tokenizer)
            continue
        messages, tools = row["messages"], row.get("tools")
        answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        runs = sorted(
            (run for example in examples for run in taught(example)),
            key=lambda run: "answer2" in tokenizer.decode(run[1]),
        )
        assert len(runs) == len(answers)
        for index, (prompt, answer) in zip(answers, runs, strict=True):
            prompts = served(tokenizer, messages[:index], tools, variables, add_generation_prompt=True)
            assert tokenizer.decode(prompt) in prompts
            # A prompt may open a thought that the answer must close, and a template may leave out the end token.
            written = tokenizer.decode(answer[:-1]).rpartition("</think>")[2].strip()
            assert any(written in text for text in served(tokenizer, messages[: index + 1], tools, variables))
    assert stopped < len(made)


@pytest.mark.parametrize("template", ["vicuna", "llama2", "gemma", "phi4_mini"])
def test_the_advice_for_tools_that_a_template_cannot_write(prepare_rows, tokenizer, template):
    messages = [turn("user", "q"), turn("assistant", "", tool_calls=[CALL]), turn("tool", "2"), turn("assistant", "a")]
    rows = [{"messages": messages, "tools": TOOLS}]
    with pytest.raises(UserError, match="--template chatml"):
        prepare_rows(rows, template=trl_template(template) if trl_template(template).exists() else template)
    assert len(learned(tokenizer, prepare_rows(rows, template="chatml").train[0])) == 2
