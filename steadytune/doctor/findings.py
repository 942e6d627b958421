"""The doctor's report: a row on the console for each check, and a JSON file that is safe to post in public."""

import io
import json
import logging
import os
import platform
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import asdict, dataclass, replace
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, Literal

from .. import memory
from ..checkpoint.files import read_json
from ..distributed.world import World
from ..errors import RunError, UserError, one_line
from ..file_names import is_reserved
from ..model import checks

logger = logging.getLogger(__name__)

Status = Literal["failed", "warning", "ok", "skipped"]

_LIBRARY_FOLDER = re.compile(r'(?<=File ")[^"]*/(site-packages/|dist-packages/|(?=steadytune/))')  # In a traceback.
_PATH = re.compile(r"""(?<![\w<>./])~?/[^\s"',:;]+""")
_ADDRESS = re.compile(r"\b\d+(\.\d+){3}(?=\]?:\d)")
_WORST_FIRST: tuple[Status, ...] = ("failed", "warning", "ok", "skipped")
_LARGEST_REPORT = 1 << 26  # Bytes. A larger file is not read.
_LONGEST_DETAIL, _LONGEST_LOG = 600, 8000  # Characters.
_SLOWER = "Runs here are right, but slower than they could be. A kernel's own row says what it needs."


@dataclass(frozen=True)
class Finding:
    status: Status
    detail: str
    fix: str = ""
    figures: dict[str, float] | None = None  # The detail's numbers, unrounded.
    log: str = ""  # What a check that failed has printed, and its traceback.


class Report:
    """The findings so far. The file is written at each check, so that it names the one that crashed or hung."""

    def __init__(self, path: Path, world: World, about: dict[str, Any], timeout: float, output_dir: Path) -> None:
        self.world, self._timeout, self._path = world, timeout, path
        # The user's folders may be relative, or have spaces in their names, which _PATH would not find.
        names = {str(each) for folder in (output_dir, Path.home(), Path.cwd()) for each in (folder, folder.resolve())}
        self._folders = sorted(names - {".", "/"}, key=len, reverse=True)
        self.hosts = [platform.node(), os.environ.get("MASTER_ADDR", "")]  # To be left out of the file.
        self.content: dict[str, Any] = {
            "passed": False,
            "unfinished": None,
            "unfinished_fix": None,
            **about,
            "checks": [],
        }
        if self.world.is_rank_zero:
            _refuse_other_file(path)
        self._save()
        _print_row("Check", "Result", "Details")

    def check(self, name: str, function: Callable[[], Finding], fix: str = "") -> bool:
        """Run a check on every rank, record the worst finding, and return whether it passed. `fix` is for an error."""
        self.content |= {"unfinished": name, "unfinished_fix": fix}
        self._save()
        began = time.monotonic()
        # NCCL ends a hung process at the timeout, with no exception to catch, so the fix is printed meanwhile.
        text = f'The check "{name}" has run for {self._timeout:g} s. If it never ends: {fix}'
        timer = threading.Timer(self._timeout, print, [text], {"file": sys.stderr, "flush": True})
        if self.world.is_rank_zero:
            timer.start()
        try:
            own = _attempt(function, fix)
        finally:
            timer.cancel()
        try:
            finding = _worst(self.world.all_gather(own))
        except RuntimeError as error:  # Another rank has died or hung.
            if own.status != "failed":
                fix = "Read that rank's message. If it is only slow, raise --timeout."
                own = Finding("failed", "another rank has stopped answering", fix, log=one_line(error))
            self.add(name, own, time.monotonic() - began)
            cause = own.detail.rstrip(".")
            raise RunError(f'The ranks lost each other in the check "{name}": {cause}. {own.fix}') from None
        self.add(name, finding, time.monotonic() - began)
        return finding.status != "failed"

    def add(self, name: str, finding: Finding, seconds: float = 0.0) -> None:
        """Record a check's finding in the report's file, and print its row."""
        self.content["checks"].append({"name": name, **asdict(finding), "seconds": round(seconds, 2)})
        self.content |= {"unfinished": None, "unfinished_fix": None}
        self._save()
        _print_row(name, "FAILED" if finding.status == "failed" else finding.status, finding.detail)
        if finding.fix:
            _print_row("", "", f"Fix: {finding.fix}")

    def finish(self) -> None:
        """Write the final report, and raise on every rank if a check has failed."""
        failed = "; ".join(check["name"] for check in self.content["checks"] if check["status"] == "failed")
        self.content["passed"] = not failed
        self._save()
        if failed:
            raise RunError(f"These checks failed: {failed}. For a bug report, attach {self._path}.", on_every_rank=True)
        logger.info("No check failed. The report is in %s.", self._path)

    def _save(self) -> None:
        """Write the anonymized report to its JSON file, on rank 0."""
        if not self.world.is_rank_zero:
            return
        try:
            self._path.write_text(json.dumps(self._anonymized(self.content), indent=2) + "\n")
        except OSError as error:
            raise UserError(f"Cannot write {self._path}: {error.strerror}. Name another file with --json.") from None

    def _anonymized(self, value: Any) -> Any:
        """Return a copy of a JSON value, with placeholders for the paths, IP addresses and host names in it."""
        if isinstance(value, dict):
            return {key: self._anonymized(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._anonymized(item) for item in value]
        if not isinstance(value, str):
            return value
        text = _LIBRARY_FOLDER.sub("", value)
        for folder in self._folders:
            text = re.sub(rf"""(?<![\w/]){re.escape(folder)}(?!\w)[^\s"',:;]*""", "<path>", text)
        text = _ADDRESS.sub("<address>", _PATH.sub("<path>", text))
        for number, host in enumerate(dict.fromkeys(filter(None, self.hosts))):
            text = re.sub(rf"(?<![\w-]){re.escape(host)}(\.[\w-]+)*(?![\w-])", f"<host {number}>", text)
        return text


def _refuse_other_file(path: Path) -> None:
    """Raise unless the report would replace nothing, an empty file or an earlier report."""
    if is_reserved(path.name) or is_reserved(path.resolve().name):
        raise UserError(f"--json {path} has the name of a model's or a run's file. Name another file.")
    size = path.stat().st_size if path.is_file() else 0
    if size > _LARGEST_REPORT or (size and not {"passed", "checks"} <= read_json(path).keys()):
        raise UserError(f"--json {path} would overwrite a file that is not an earlier report. Name another file.")


def _attempt(function: Callable[[], Finding], fix: str) -> Finding:
    """Run a check with its output captured. An exception becomes a failed finding, and a fallback a warning."""
    printed = io.StringIO()
    fallbacks = BufferingHandler(capacity=sys.maxsize)
    fallbacks.setLevel(logging.WARNING)
    try:
        with redirect_stdout(printed), redirect_stderr(printed), ExitStack() as stack:
            for package in (checks, memory):  # Start-up checks and --auto_fit warn as they fall back to slow paths.
                source = logging.getLogger(package.__name__)
                source.addHandler(fallbacks)
                stack.callback(source.removeHandler, fallbacks)
            finding = function()
    except Exception as error:  # A broken library or driver fails in any way.
        log = printed.getvalue() + traceback.format_exc()
        return Finding("failed", one_line(error)[:_LONGEST_DETAIL], fix, log=log[-_LONGEST_LOG:])
    if fallbacks.buffer and finding.status == "ok":
        messages = " ".join(dict.fromkeys(record.getMessage() for record in fallbacks.buffer))
        detail = f"{finding.detail}, but: {messages[:_LONGEST_DETAIL]}"
        return replace(finding, status="warning", detail=detail, fix=_SLOWER)
    return finding


def _worst(findings: list[Finding]) -> Finding:
    """Return the worst of the ranks' findings for one check. It names the ranks, unless all had that result."""
    worst = min(findings, key=lambda finding: _WORST_FIRST.index(finding.status))
    ranks = [str(rank) for rank, finding in enumerate(findings) if finding.status == worst.status]
    if len(ranks) == len(findings):
        return worst
    return replace(worst, detail=f"on rank {', '.join(ranks)}: {worst.detail}")


def _print_row(name: str, status: str, detail: str) -> None:
    logger.info("%-36s %-8s %s", name, status, detail)
