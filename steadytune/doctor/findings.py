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
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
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


class Anonymizer:
    """Takes host names, addresses and paths out of the report."""

    def __init__(self, folders: Iterable[Path]) -> None:
        """Hide this host and the user's `folders`, which may be relative or have spaces in their names."""
        names = {str(each) for folder in (*folders, Path.home(), Path.cwd()) for each in (folder, folder.resolve())}
        self._folders = sorted(names - {".", "/"}, key=len, reverse=True)
        self._hosts: list[str] = []
        self.add_hosts([platform.node(), os.environ.get("MASTER_ADDR", "")])

    def add_hosts(self, hosts: Iterable[str]) -> None:
        self._hosts += [host for host in dict.fromkeys(hosts) if host and host not in self._hosts]

    def __call__(self, content: Any) -> Any:
        """Return a copy of the JSON value `content`, with every string anonymized."""
        if isinstance(content, dict):
            return {key: self(value) for key, value in content.items()}
        if isinstance(content, list):
            return [self(value) for value in content]
        return self._text(content) if isinstance(content, str) else content

    def _text(self, text: str) -> str:
        """Replace the paths, IP addresses and host names in `text` with placeholders."""
        text = _LIBRARY_FOLDER.sub("", text)
        for folder in self._folders:
            text = re.sub(rf"""(?<![\w/]){re.escape(folder)}(?!\w)[^\s"',:;]*""", "<path>", text)
        text = _ADDRESS.sub("<address>", _PATH.sub("<path>", text))
        for number, host in enumerate(self._hosts):
            text = re.sub(rf"(?<![\w-]){re.escape(host)}(\.[\w-]+)*(?![\w-])", f"<host {number}>", text)
        return text


@dataclass(frozen=True)
class Finding:
    status: Status
    detail: str
    fix: str = ""
    figures: dict[str, float] | None = None  # The detail's numbers, unrounded.
    log: str = ""  # What a check that failed has printed, and its traceback.


class Report:
    """The findings so far. The file is written at each check, so that it names the one that crashed or hung."""

    def __init__(self, path: Path, world: World, about: dict[str, Any], timeout: float, anonymize: Anonymizer) -> None:
        self.world, self._timeout = world, timeout
        self._path, self._anonymize = path, anonymize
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
        with self._warning_if_slow(name, fix):
            own = _attempt(function, fix)
        try:
            finding = _worst(self.world.all_gather(own))
        except RuntimeError as error:
            raise self._lost_peer_error(name, own, error, time.monotonic() - began) from None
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

    @contextmanager
    def _warning_if_slow(self, name: str, fix: str) -> Iterator[None]:
        """Print `fix` if the block outlasts the timeout. NCCL ends a hung process then, with no exception to catch."""
        text = f'The check "{name}" has run for {self._timeout:g} s. If it never ends: {fix}'
        timer = threading.Timer(self._timeout, print, [text], {"file": sys.stderr, "flush": True})
        if self.world.is_rank_zero:
            timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _lost_peer_error(self, name: str, own: Finding, error: RuntimeError, seconds: float) -> RunError:
        """Record that another rank has died or hung during a check, and return the error that ends the doctor."""
        if own.status != "failed":
            fix = "Read that rank's message. If it is only slow, raise --timeout."
            own = Finding("failed", "another rank has stopped answering", fix, log=one_line(error))
        self.add(name, own, seconds)
        return RunError(f'The ranks lost each other in the check "{name}": {own.detail.rstrip(".")}. {own.fix}')

    def _save(self) -> None:
        """Write the anonymized report to its JSON file, on rank 0."""
        if not self.world.is_rank_zero:
            return
        try:
            self._path.write_text(json.dumps(self._anonymize(self.content), indent=2) + "\n")
        except OSError as error:
            raise UserError(f"Cannot write {self._path}: {error.strerror}. Name another file with --json.") from None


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
    try:
        with redirect_stdout(printed), redirect_stderr(printed), _noting_fallbacks() as fallbacks:
            finding = function()
    except Exception as error:  # A broken library or driver fails in any way.
        log = printed.getvalue() + traceback.format_exc()
        return Finding("failed", one_line(error)[:_LONGEST_DETAIL], fix, log=log[-_LONGEST_LOG:])
    if fallbacks and finding.status == "ok":
        messages = " ".join(dict.fromkeys(record.getMessage() for record in fallbacks))
        detail = f"{finding.detail}, but: {messages[:_LONGEST_DETAIL]}"
        return replace(finding, status="warning", detail=detail, fix=_SLOWER)
    return finding


@contextmanager
def _noting_fallbacks() -> Iterator[list[logging.LogRecord]]:
    """Collect the warnings that start-up checks and --auto_fit log in the block, as they fall back to slow paths."""
    handler = BufferingHandler(capacity=sys.maxsize)
    handler.setLevel(logging.WARNING)
    sources = [logging.getLogger(package.__name__) for package in (checks, memory)]
    for source in sources:
        source.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        for source in sources:
            source.removeHandler(handler)


def _worst(findings: list[Finding]) -> Finding:
    """Return the worst of the ranks' findings for one check. It names the ranks, unless all had that result."""
    worst = min(findings, key=lambda finding: _WORST_FIRST.index(finding.status))
    ranks = [str(rank) for rank, finding in enumerate(findings) if finding.status == worst.status]
    if len(ranks) == len(findings):
        return worst
    return replace(worst, detail=f"on rank {', '.join(ranks)}: {worst.detail}")


def _print_row(name: str, status: str, detail: str) -> None:
    logger.info("%-36s %-8s %s", name, status, detail)
