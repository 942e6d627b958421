"""Converts models with llama.cpp's own script, and asks its programs and Ollama about the result."""

import json
import runpy
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import cache
from tempfile import TemporaryDirectory
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from tests.support.other_tools import llama_cpp_programs, llama_cpp_source, ollama_program
from tests.support.ranks import free_port


def _gguf():
    """The library that the converter comes with."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(llama_cpp_source() / "gguf-py")
        import gguf
    return gguf


@cache
def real_vocabulary(name):
    """The tokens and merges in one of llama.cpp's test files: its converter refuses an unknown byte-level one."""
    gguf = _gguf()
    fields = gguf.GGUFReader(llama_cpp_source() / "models" / f"ggml-vocab-{name}.gguf").fields
    tokens, kinds, merges = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type", "merges"))
    vocabulary = {token: index for index, token in enumerate(tokens) if kinds[index] == gguf.TokenType.NORMAL}
    return vocabulary, [tuple(merge.split(" ")) for merge in merges]


def convert(folder, target):
    """In this process, which has imported torch already."""
    script = str(llama_cpp_source() / "convert_hf_to_gguf.py")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", list(sys.path))
        patch.setattr(sys, "argv", [script, str(folder), "--outfile", str(target), "--outtype", "f32"])
        runpy.run_path(script, run_name="__main__")
    return target


def run_program(name, *words, text=""):
    """Its standard output and its log."""
    command = [llama_cpp_programs() / name, *map(str, words)]
    done = subprocess.run(command, input=text, capture_output=True, text=True, errors="replace", timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr


def tokenize(model, text):
    """The ids, and the log, which names the model's special tokens."""
    ids, log = run_program("llama-tokenize", "--model", model, "--ids", "--no-escape", "--stdin", text=text)
    return json.loads(ids), log


@contextmanager
def _serving(command, port, health, log, environment=None):
    """Yields a function that posts JSON to a path of the server, or gets it."""
    opener = build_opener(ProxyHandler({}))

    def ask(path, **body):
        data = json.dumps(body).encode() if body else None
        request = Request(f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"})
        with opener.open(request, timeout=600) as response:
            return json.load(response)

    def is_ready():
        with suppress(OSError):  # It refuses connections at first, and llama.cpp answers 503 while it loads.
            return ask(health)

    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output, env=environment) as server:
        try:
            while not is_ready():
                assert server.poll() is None, log.read_text(errors="replace")
                time.sleep(0.2)
            yield ask
        finally:
            server.terminate()  # Lets Ollama end the child process that runs the model.
            with suppress(subprocess.TimeoutExpired):
                server.wait(10)
            server.kill()


def llama_server(model):
    """Serves the model on the loopback interface."""
    port = free_port()
    options = ["--jinja", "--host", "127.0.0.1", "--port", port, "--threads", 1, "--ctx-size", 4096, "--parallel", 1]
    command = [llama_cpp_programs() / "llama-server", "--model", model, *map(str, options)]
    return _serving(command, port, "/health", model.with_suffix(".log"))


@contextmanager
def ollama_server(modelfile, name):
    """Serves the Modelfile's model under that name on the loopback interface, from a store of its own."""
    program, port, log = ollama_program(), free_port(), modelfile.with_name("ollama.log")
    with TemporaryDirectory(dir=modelfile.parent) as home:
        environment = {
            "HOME": home,
            "OLLAMA_MODELS": f"{home}/models",
            "OLLAMA_HOST": f"127.0.0.1:{port}",
            "OLLAMA_NO_CLOUD": "1",
        }
        with _serving([program, "serve"], port, "/api/version", log, environment) as ask:
            command = [program, "create", name, "-f", modelfile]
            done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
            assert done.returncode == 0, done.stderr
            yield ask
