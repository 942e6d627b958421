"""The console and OUT/steadytune.log: rank 0 prints, libraries keep quiet, and a broken stream never ends a run."""

import logging
import os
import re
import sys
import time
import traceback
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .. import errors
from ..config.public import mask_secrets

# A message marks coloured text with these, since real escape sequences in it are shown and not obeyed.
GREEN, RESET = "\ufdd0", "\ufdd1"
_COLOURS = str.maketrans({GREEN: "\x1b[32m", RESET: "\x1b[0m"})
# Control characters but tab and newline, those that reverse the direction of text, and halves of surrogate pairs.
_CONTROLS = "\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff"
_NOISY_LIBRARY = re.compile(r"[/\\](torch|deepspeed|transformers|peft|bitsandbytes|fla)[/\\]")
# DeepSpeed's warning that the GPU is so full that every step waits for the allocator.
_WORTH_SHOWING = "allocator cache flushes"
_PACKAGE = errors.__package__ or ""  # A copy may sit inside another package.
_MAX_LINES = 10_000  # That wait for the log file, and that are remembered to leave out a library's repetitions.

# Lines wait until the run takes over its output folder, so a run that never does writes nothing. logging's
# MemoryHandler would lose its file if any library or callback called `dictConfig`, which closes every handler.
_waiting_lines: deque[str] = deque(maxlen=_MAX_LINES)
_log_path: Path | None = None


@contextmanager
def console(is_rank_zero: bool) -> Iterator[None]:
    """Print this package's log records if `is_rank_zero`, collect the log file's lines, and survive a broken stream.

    Calls may nest, as when a command learns its rank only once it has joined the others.
    """
    logger = logging.getLogger(_PACKAGE)
    level, propagate, handlers = logger.level, logger.propagate, logger.handlers
    other_handlers = [handler for handler in handlers if not isinstance(handler, _ConsoleHandler)]
    logger.handlers = [*other_handlers, _ConsoleHandler(logging.DEBUG if is_rank_zero else logging.CRITICAL + 1)]
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    stdout: Any = _SafeStream(sys.stdout, "standard output")
    stderr: Any = _SafeStream(sys.stderr, "standard error")
    try:
        with ExitStack() as stack, redirect_stdout(stdout), redirect_stderr(stderr):
            if other_handlers == handlers:  # This is the outermost call.
                stack.enter_context(_log_warnings_and_error())
            yield
    finally:
        stdout.warns = stderr.warns = False  # Libraries' log handlers keep them, and flush them as Python exits.
        logger.propagate, logger.handlers = propagate, handlers
        logger.setLevel(level)


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        """Write the record to the log file, and print it too if its level is INFO or above."""
        text, stream = printable(record.getMessage(), escape=_CONTROLS), sys.stdout
        if record.levelno >= logging.WARNING:
            text, stream = f"Warning: {mask_secrets(text)}", sys.stderr
        _write_to_log(text)
        if record.levelno >= logging.INFO:
            tqdm.write(text.translate(_COLOURS), file=stream)
            stream.flush()


class _SafeStream:
    """A stream that warns once and goes on if its reader goes away, as `tee` does on Ctrl-C, or its disk fills."""

    def __init__(self, stream: Any, name: str) -> None:
        self._stream, self._name = stream, name
        self.warns = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        """Write `text`, with ? for characters that the stream cannot encode. A failure raises nothing."""
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        self._try_call("write", text.encode(encoding, "replace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        self._try_call("flush")

    def isatty(self) -> bool:
        return bool(self._try_call("isatty"))

    def _try_call(self, method: str, *arguments: str) -> Any:
        """Call a method of the wrapped stream. If it fails, return None, with a warning the first time."""
        try:
            return getattr(self._stream, method)(*arguments)
        except (OSError, ValueError, AttributeError) as error:  # Broken or full, closed, or None from the start.
            if self.warns:
                self.warns = False
                cause = getattr(error, "strerror", None) or "it is closed"
                print_error(f"Warning: Cannot write to {self._name} ({cause}). The run goes on without it.")


def printable(text: str, escape: str = _CONTROLS + GREEN + RESET) -> str:
    """Return `text` with the characters that a terminal would obey spelled out, as in `\\x1b`."""
    return re.sub(f"[{escape}]", lambda match: ascii(match[0])[1:-1], text)


def print_error(text: str) -> None:
    """Print `text` to standard error with its secrets masked, or do nothing if that stream is broken."""
    with suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(printable(mask_secrets(text)) + "\n")
        sys.stderr.flush()


def flush_or_discard_output() -> None:
    """Flush stdout and stderr, and send a broken one to /dev/null. Python would else exit with status 120."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())
        except (ValueError, AttributeError):
            continue


def use_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR")


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Keep libraries' warnings and progress bars off the console, unless TRANSFORMERS_VERBOSITY is set.

    Every rank would repeat them. The warnings still go to the log file.
    """
    from transformers.utils import logging as transformers_logging

    quiet = "TRANSFORMERS_VERBOSITY" not in os.environ
    show_warning = warnings.showwarning

    def log_and_maybe_show(message: Any, category: type[Warning], filename: str, lineno: int, *rest: Any) -> None:
        _log_library_warning_once(f"{os.path.basename(filename)}:{lineno}", f"{category.__name__}: {message}")
        if not (quiet and _NOISY_LIBRARY.search(filename)):
            show_warning(message, category, filename, lineno, *rest)

    def is_shown_on_console(record: logging.LogRecord) -> bool:
        return not quiet or record.levelno >= logging.ERROR or _WORTH_SHOWING in str(record.msg)

    # Filters and not levels, so that the records are still made. transformers' loggers share their parent's handler.
    filtered = [logging.getLogger("DeepSpeed"), logging.getLogger("bitsandbytes.backends.cpu.ops")]
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.showwarning = log_and_maybe_show  # type: ignore[assignment]
        for each in (*filtered, *transformers_logging.get_logger().handlers):
            each.addFilter(is_shown_on_console)
            stack.callback(each.removeFilter, is_shown_on_console)
        if quiet and transformers_logging.is_progress_bar_enabled():
            transformers_logging.disable_progress_bar()
            stack.callback(transformers_logging.enable_progress_bar)
        yield


def start_log_file(folder: Path) -> None:
    """Start the log file in `folder`: append the lines so far, and from now on each line as it comes."""
    global _log_path
    _log_path = folder.absolute() / "steadytune.log"
    _flush_log_file()


@contextmanager
def _log_warnings_and_error() -> Iterator[None]:
    """Send libraries' warnings, and the error that ends the block, to the log file, and then end that log."""
    global _log_path
    make_record = logging.getLogRecordFactory()

    # Many libraries keep their records from the root logger, and a handler there would also hide the warnings of the
    # rest from the console. The factory is the one place that sees them all.
    def make_record_and_log_warning(*arguments: object, **keywords: object) -> logging.LogRecord:
        record = make_record(*arguments, **keywords)
        if record.levelno >= logging.WARNING and not f"{record.name}.".startswith(f"{_PACKAGE}."):
            with suppress(TypeError, ValueError):  # Its arguments do not fit its format, as logging will report.
                _log_library_warning_once(record.name, record.getMessage())
        return record

    logging.setLogRecordFactory(make_record_and_log_warning)
    try:
        yield
    except errors.RunError as error:
        _write_to_log(mask_secrets(str(error) if isinstance(error, errors.Stopped) else f"Error: {error}"))
        raise
    except (Exception, KeyboardInterrupt):
        _write_to_log(mask_secrets(traceback.format_exc()))
        raise
    finally:
        logging.setLogRecordFactory(make_record)
        _log_path = None
        _waiting_lines.clear()
        _log_library_warning_once.cache_clear()


@lru_cache(maxsize=_MAX_LINES)
def _log_library_warning_once(source: str, message: str) -> None:
    _write_to_log(mask_secrets(f"Warning from {source}: {message}"))


def _write_to_log(text: str) -> None:
    """Add `text` to the log file after the time, without colours or other characters that `cat` would obey."""
    plain = re.sub(rf"\x1b\[[0-9;]*m|[{_CONTROLS}{GREEN}{RESET}]", "", text).rstrip()
    _waiting_lines.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {plain}\n")
    _flush_log_file()


def _flush_log_file() -> None:
    """Append the waiting lines to the log file, but never through a link. On a full disk they wait on."""
    if _log_path is not None:
        with suppress(OSError):
            descriptor = os.open(_log_path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            with open(descriptor, "a", encoding="utf-8") as file:
                file.write("".join(_waiting_lines))
            _waiting_lines.clear()
