"""Where messages go: one rank speaks, the libraries keep quiet, and a stream that fails never ends a run."""

import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any

from tqdm import tqdm

from .. import errors

# A message marks coloured text with these, since real escape sequences in it are shown and not obeyed.
GREEN, RESET = "\ufdd0", "\ufdd1"
_COLOURS = str.maketrans({GREEN: "\x1b[32m", RESET: "\x1b[0m"})
# Control characters but tab and newline, those that reverse the direction of text, and halves of surrogate pairs.
_CONTROLS = "\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff"
_PACKAGE = errors.__package__  # A copy may sit inside another package.


def printable(text: str) -> str:
    """`text` with the characters that a terminal would obey spelled out, as in `\\x1b`."""
    return _spell_out(f"[{_CONTROLS}{GREEN}{RESET}]", text)


def _spell_out(pattern: str, text: str) -> str:
    return re.sub(pattern, lambda found: ascii(found[0])[1:-1], text)


class _ForgivingStream:
    """Stands in for a stream whose reader may go away, as `tee` does on Ctrl-C, or whose disk may fill."""

    def __init__(self, stream: Any, name: str) -> None:
        self._stream, self._name = stream, name
        self.warns = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        with self._forgiving():
            self._stream.write(text.encode(encoding, "replace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        with self._forgiving():
            self._stream.flush()

    def isatty(self) -> bool:
        with self._forgiving():
            return self._stream.isatty()
        return False

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, AttributeError) as error:  # Broken or full, closed, or None from the start.
            if self.warns:
                self.warns = False
                cause = getattr(error, "strerror", None) or "it is closed"
                tell_error(f"Warning: Cannot write to {self._name} ({cause}). The run goes on without it.")


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text = _spell_out(f"[{_CONTROLS}]", record.getMessage()).translate(_COLOURS)
        stream = sys.stdout
        if record.levelno >= logging.WARNING:
            stream, text = sys.stderr, f"Warning: {text}"
        tqdm.write(text, file=stream)
        stream.flush()


@contextmanager
def console(speaks: bool) -> Iterator[None]:
    logger = logging.getLogger(_PACKAGE)
    handler = _Handler() if speaks else logging.NullHandler()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    stdout: Any = _ForgivingStream(sys.stdout, "standard output")
    stderr: Any = _ForgivingStream(sys.stderr, "standard error")
    try:
        with redirect_stdout(stdout), redirect_stderr(stderr):
            yield
    finally:
        stdout.warns = stderr.warns = False  # Libraries' log handlers keep them, and flush them as Python exits.
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def tell_error(text: str) -> None:
    """Print to standard error, if that can be done."""
    with suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(printable(text) + "\n")
        sys.stderr.flush()


def settle_streams() -> None:
    """Drop what cannot be written. Python tries again as it exits, and a failure then makes the exit status 120."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())
        except (ValueError, AttributeError):
            continue


def colours() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR")


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Every rank would repeat their notices and progress bars. Setting TRANSFORMERS_VERBOSITY keeps them."""
    if "TRANSFORMERS_VERBOSITY" in os.environ:
        yield
        return
    from transformers.utils import logging as transformers_logging

    def errors_only(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    # A filter, because DeepSpeed sets its logger's level itself on import.
    noisy = [logging.getLogger(name) for name in ("DeepSpeed", "bitsandbytes.backends.cpu.ops")]
    verbosity, bars = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    for logger in noisy:
        logger.addFilter(errors_only)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"(torch|deepspeed|transformers|peft|bitsandbytes)\b")
            yield
    finally:
        for logger in noisy:
            logger.removeFilter(errors_only)
        transformers_logging.set_verbosity(verbosity)
        if bars:
            transformers_logging.enable_progress_bar()
