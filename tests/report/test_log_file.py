"""OUT/steadytune.log has what the run and its libraries said."""

import inspect
import logging
import logging.config
import re
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import steadytune
from steadytune import Callback
from steadytune.cli import train_command
from steadytune.report.console import console, quiet_libraries
from tests.support.runs import arguments


class Noisy(Callback):
    def on_log(self, entry):
        logging.config.dictConfig({"version": 1, "disable_existing_loggers": False})  # It closes every handler.
        for name in ("transformers.models.llama", "DeepSpeed"):
            logging.getLogger(name).warning("said by %s", name)
        logging.getLogger("DeepSpeed").warning("refused %s", {"comet": {"api_key": "hush"}})
        warnings.warn_explicit("said by torch", FutureWarning, torch.__file__, 1)
        if entry["step"] == 2:
            raise ZeroDivisionError


def test_the_log_is_whole_across_resumes_and_only_training_writes_it(config, capsys):
    config = replace(config, max_steps=3, save_strategy="steps", save_steps=1, background_save=False)
    log = Path(config.output_dir, "steadytune.log")
    assert train_command(arguments(replace(config, dry_run=True))) == 0
    assert train_command(arguments(replace(config, data_path="~data/x.jsonl"))) == 2
    assert "The data file ~data/x.jsonl does not exist" in capsys.readouterr().err and not log.exists()

    with pytest.raises(ZeroDivisionError):
        steadytune.train(config, callbacks=[Noisy()])
    first = log.read_text()
    assert re.findall(r"said by (\w+)", first) == ["transformers", "DeepSpeed", "torch"]
    assert "said by" not in str(capsys.readouterr())
    assert first.index("17 read") < first.index("step 1/3") < first.index("ZeroDivisionError") and "hush" not in first

    assert train_command([*arguments(config), "--lazy_preprocess"]) == 0
    both = log.read_text()
    assert both.startswith(first) and both.count("--lazy_preprocess has no effect") == both.count("step 3/3") == 1
    assert train_command(arguments(config)) == 0
    assert log.read_text() == both and not list(log.parent.glob("moved-aside*"))


def test_a_link_in_the_logs_place_is_not_written_through(config, tmp_path):
    Path(config.output_dir).mkdir()
    Path(config.output_dir, "steadytune.log").symlink_to(tmp_path / "notes.txt")
    assert len(steadytune.train(replace(config, max_steps=1))) == 1
    assert not (tmp_path / "notes.txt").exists()


def test_deepspeeds_warning_of_a_full_gpu_is_shown():
    from deepspeed.runtime.zero import stage3

    (warning,) = re.findall(r'logger\.warning\(\s*"(.*cache flushes.*)"', inspect.getsource(stage3))
    records = [logging.makeLogRecord({"msg": text, "levelno": logging.WARNING}) for text in (warning, "Another.")]
    with quiet_libraries():
        assert [bool(stage3.logger.filter(record)) for record in records] == [True, False]


def test_a_console_inside_another_prints_each_line_once(capsys):
    with console(is_rank_zero=True), console(is_rank_zero=True):
        logging.getLogger("steadytune.any").info("once")
    assert capsys.readouterr().out == "once\n"
