"""`steadytune chat` on an export."""

import io
from dataclasses import replace

import steadytune
from steadytune.cli import conversation, main


def test_chat_expands_home_and_keeps_escape_sequences_off_the_terminal(config, tmp_path, monkeypatch, capsys):
    steadytune.train(replace(config, max_steps=1, use_lora=True, use_special_tokens=True))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("sys.stdin", io.StringIO("Who are you?\n"))
    monkeypatch.setattr(conversation, "answer_text", lambda *_: "I am\n\x1b]0;title\x07 Steady")
    capsys.readouterr()
    assert main(["chat", "~/out", "--max_new_tokens", "2"]) == 0
    assert capsys.readouterr().out == "I am\n\\x1b]0;title\\x07 Steady\n"
