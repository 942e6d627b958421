"""A tiny model learns a few rows by heart. Stock transformers as a server, and --predictions, get them back."""

import json

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import steadytune
from steadytune.cli import main
from tests.support.rows import CALL, TOOLS, turn, write_rows
from tests.support.runs import small_run, write_model
from tests.support.tokenizers import byte_level_tokenizer, trl_template, with_tags_of

SYSTEM = turn("system", "Be brief.")
PLAIN = [
    SYSTEM,
    turn("user", "A fruit?"),
    turn("assistant", "A pear."),
    turn("user", "More?"),
    turn("assistant", "Figs."),
]
REASONED = [SYSTEM, turn("user", "2+2?"), turn("assistant", "Four.", reasoning_content="Two twos.")]
CALLING = [
    SYSTEM,
    turn("user", "Add one."),
    turn("assistant", "", reasoning_content="I need a tool.", tool_calls=[CALL]),
    turn("tool", "2", name="add", tool_call_id=CALL["id"]),
    turn("assistant", "It is two."),
]
ROWS = [{"messages": PLAIN}, {"messages": REASONED}, {"messages": CALLING, "tools": TOOLS}]
THINKING = ({"enable_thinking": False}, {"enable_thinking": True})
# For each template: what a server is sent to turn thinking off and on, and the tokens that end an answer and a call.
TEMPLATES = {
    "gemma4_v10": (THINKING, "<turn|>", "<|tool_response>"),
    "qwen3_5_think": (THINKING, "<|im_end|>", "<|im_end|>"),
    "glm4moe": (THINKING, "<|user|>", "<|observation|>"),
    "mistral_medium_3_5": (({"reasoning_effort": "none"}, {"reasoning_effort": "high"}), "</s>", "</s>"),
    "gptoss": (({}, {}), "<|return|>", "<|call|>"),
}


@pytest.mark.full
@pytest.mark.parametrize("name", TEMPLATES)
def test_the_export_writes_its_training_answers_and_stops(name, tmp_path):
    switch, answer_end, call_end = TEMPLATES[name]
    tokenizer = with_tags_of(trl_template(name), byte_level_tokenizer(special=()))
    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": len(tokenizer), "max_position_embeddings": 2048}
    base = write_model(tmp_path / "base", tokenizer=tokenizer, **sizes)
    settings = {"model_max_length": None, "max_steps": 120, "learning_rate": 1e-2, "weight_decay": 0.0}
    steadytune.train(small_run(base, write_rows(tmp_path / "rows.jsonl", ROWS), tmp_path / "out", **settings))

    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    expected = []
    for number, row in enumerate(ROWS):
        messages = [
            {**each, "thinking": each["reasoning_content"]} if "reasoning_content" in each else each
            for each in row["messages"]
        ]
        for index, answer in enumerate(messages):
            if answer["role"] != "assistant":
                continue
            kwargs = switch["thinking" in answer]
            inputs = tokenizer.apply_chat_template(
                messages[:index], row.get("tools"), add_generation_prompt=True, return_tensors="pt", **kwargs
            )
            output = model.generate(**inputs, max_new_tokens=120, do_sample=False)
            text = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :])
            assert answer["content"] in text and answer.get("thinking", "") in text
            assert ("add" in text) == ("tool_calls" in answer)
            end = call_end if "tool_calls" in answer else answer_end
            assert text.endswith(end)
            written = text.removesuffix(end).strip()
            prompt = tokenizer.decode(inputs["input_ids"][0])
            expected.append(
                {
                    "row": number,
                    "turn": index,
                    "prompt": prompt,
                    "answer": written,
                    "prediction": written,
                    "stopped": True,
                }
            )

    data, target = tmp_path / "rows.jsonl", tmp_path / "predictions.jsonl"
    for batch_size in (1, 4):
        flags = ["--data_path", data, "--predictions", target, "--per_device_eval_batch_size", batch_size]
        assert main(["eval", str(tmp_path / "out"), "--use_cpu", *map(str, flags)]) == 0
        assert [json.loads(line) for line in target.read_text().splitlines()] == expected
