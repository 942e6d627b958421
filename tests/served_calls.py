"""Count a model's right tool calls in llama.cpp's server, with no code of steadytune's.

python -m tests.served_calls MODEL DATA [--template_of FOLDER]

DATA is a JSON list of ShareGPT rows with "tools", as in glaive_toolcall_en_demo.json.
"""

import argparse
import json
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.error import HTTPError

from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.gguf_files import convert, llama_server

ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}


def count_calls(ask, rows, calls_of, max_tokens=128):
    """The calls in the rows, and how many of them the server returns with the right name and arguments."""
    calls = right = 0
    for row in rows:
        tools = [{"type": "function", "function": tool} for tool in json.loads(row["tools"] or "[]")]
        history = []
        for turn in row["conversations"]:
            if turn["from"] != "function_call":
                history.append({"role": ROLES[turn["from"]], "content": turn["value"]})
                continue
            wanted = json.loads(turn["value"])
            calls += 1
            right += wanted in calls_of(ask, max_tokens, messages=history, tools=tools)
            function = wanted | {"arguments": json.dumps(wanted["arguments"], ensure_ascii=False)}
            history.append({"role": "assistant", "tool_calls": [{"type": "function", "function": function}]})
    return calls, right


def written_calls(ask, max_tokens, **request):
    """The calls that the model writes by itself, after the server's prompt."""
    prompt = ask("/apply-template", **request)["prompt"]
    text, calls = ask("/completion", prompt=prompt, temperature=0, n_predict=max_tokens)["content"], []
    for written in re.findall("<tool_call>(.*?)</tool_call>", text, re.DOTALL):
        with suppress(ValueError):
            calls.append(json.loads(written))
    return calls


def constrained_calls(ask, max_tokens, **request):
    """Those of the chat API, whose grammar allows only valid JSON that fits a tool's parameters."""
    try:
        reply = ask("/v1/chat/completions", temperature=0, max_tokens=max_tokens, **request)
        message = reply["choices"][0]["message"]
        functions = [call["function"] for call in message.get("tool_calls", [])]
        return [{"name": each["name"], "arguments": json.loads(each["arguments"])} for each in functions]
    except (HTTPError, ValueError):  # The model wrote something that is no call.
        return []


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--template_of", help="an export whose tokenizer and template are to serve the model")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_pretrained(given.model).save_pretrained(folder)
        AutoTokenizer.from_pretrained(given.template_of or given.model).save_pretrained(folder)
        with llama_server(convert(folder, Path(folder, "model.gguf"))) as ask:
            for calls_of in (written_calls, constrained_calls):
                calls, right = count_calls(ask, json.loads(given.data.read_bytes()), calls_of)
                print(f"{calls_of.__name__}: {right} of {calls} are right", flush=True)
