"""A place to write is never a URL, which would become a local folder named after its scheme."""

from dataclasses import replace
from pathlib import Path

import pytest

from steadytune import UserError
from steadytune.cli import main

URL = "s3://bucket/run"


@pytest.mark.parametrize("name", ["output_dir", "logging_dir", "cache_dir", "dump_labels"])
def test_a_setting_refuses_a_url_as_text_or_as_a_path(config, name):
    for url in (URL, Path(URL), "hf://buckets/me/run", "simplecache::gs://bucket"):
        with pytest.raises(UserError, match=f"--{name} .* is a URL"):
            replace(config, dry_run=True, **{name: url})
    for path in ("./s3:/bucket", "run-12:30/out", "/mnt/s3:/bucket", "a:b"):
        assert getattr(replace(config, dry_run=True, **{name: path}), name) == path


@pytest.mark.parametrize(
    "command",
    [
        "eval model --data_path rows.jsonl --predictions",
        "doctor --only folder --output_dir",
        "doctor --only folder --json",
        "checkpoint export source",
        "checkpoint reshard --ranks 2 source",
    ],
)
def test_a_command_refuses_a_url_and_writes_nothing(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main([*command.split(), URL]) == 2
    assert "is a URL" in capsys.readouterr().err and not list(tmp_path.iterdir())
