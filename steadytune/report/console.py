"""Where messages go: one rank speaks, the libraries keep quiet, and a stream that fails never ends a run.

OUT/steadytune.log: what a run said, and its libraries' warnings.

Lines are held in memory until the run takes over its output folder, so a run that never does writes nothing.
"""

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
    """Records below INFO go to the log file alone."""

    speaks = False

    def emit(self, record: logging.LogRecord) -> None:
        if not self.speaks:
            return
        text = _spell_out(f"[{_CONTROLS}]", record.getMessage()).translate(_COLOURS)
        stream = sys.stdout
        if record.levelno >= logging.WARNING:
            stream, text = sys.stderr, f"Warning: {mask_secrets(text)}"
        write(text)
        if record.levelno >= logging.INFO:
            tqdm.write(text, file=stream)
            stream.flush()


_HANDLER = _Handler()


@contextmanager
def console(speaks: bool) -> Iterator[None]:
    """Calls may nest, as when a command learns its rank only once it has joined the others."""
    logger = logging.getLogger(PACKAGE)
    before = logger.level, logger.propagate, logger.handlers[:], _HANDLER.speaks
    logger.addHandler(_HANDLER)
    logger.setLevel(logging.DEBUG)
    logger.propagate, _HANDLER.speaks = False, speaks
    stdout: Any = _ForgivingStream(sys.stdout, "standard output")
    stderr: Any = _ForgivingStream(sys.stderr, "standard error")
    try:
        with collecting(), redirect_stdout(stdout), redirect_stderr(stderr):
            yield
    finally:
        stdout.warns = stderr.warns = False  # Libraries' log handlers keep them, and flush them as Python exits.
        level, logger.propagate, logger.handlers, _HANDLER.speaks = before
        logger.setLevel(level)


def tell_error(text: str) -> None:
    """Print to standard error, if that can be done."""
    with suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(printable(mask_secrets(text)) + "\n")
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
    """Their warnings go to the log file alone, since every rank would repeat them, and they draw no progress bars.

    Setting TRANSFORMERS_VERBOSITY shows both.
    """
    from transformers.utils import logging as transformers_logging

    quiet = "TRANSFORMERS_VERBOSITY" not in os.environ
    show_warning = warnings.showwarning

    def keep_warning(message: Any, category: type[Warning], filename: str, lineno: int, *rest: Any) -> None:
        write_library_warning(f"{os.path.basename(filename)}:{lineno}", f"{category.__name__}: {message}")
        if not (quiet and _NOISY_LIBRARY.search(filename)):
            show_warning(message, category, filename, lineno, *rest)

    def is_shown(record: logging.LogRecord) -> bool:
        return not quiet or record.levelno >= logging.ERROR or _WORTH_SHOWING in str(record.msg)

    # Filters and not levels, so that the records are still made. transformers' loggers share their parent's handler.
    filtered = [logging.getLogger("DeepSpeed"), logging.getLogger("bitsandbytes.backends.cpu.ops")]
    with ExitStack() as stack, collecting(), warnings.catch_warnings():
        warnings.showwarning = keep_warning  # type: ignore[assignment]
        for each in (*filtered, *transformers_logging.get_logger().handlers):
            each.addFilter(is_shown)
            stack.callback(each.removeFilter, is_shown)
        if quiet and transformers_logging.is_progress_bar_enabled():
            transformers_logging.disable_progress_bar()
            stack.callback(transformers_logging.enable_progress_bar)
        yield


NAME = "steadytune.log"
PACKAGE = errors.__package__ or ""  # A copy may sit inside another package.
_MOST_LINES = 10_000  # That are held, and that are remembered to leave out a library's repetitions.
_STYLES = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # Colours, and what else `cat` would have obeyed.


class _Log:
    def __init__(self) -> None:
        self.path: Path | None = None
        self.held: deque[str] = deque(maxlen=_MOST_LINES)
        self.from_libraries: set[str] = set()

    def flush(self) -> None:
        if self.path is None:
            return
        # A full disk must not end the run here. The lines wait for the next try.
        with suppress(OSError), open(self.path, "ab", opener=_not_through_a_link) as file:
            file.write("".join(self.held).encode(errors="backslashreplace"))
            file.flush()
            self.held.clear()


_log: _Log | None = None


def _not_through_a_link(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o666)


@contextmanager
def collecting() -> Iterator[None]:
    """Gathers the lines for `start_in`, and last the error that ends the block. An inner call joins the outer one."""
    global _log
    if _log is not None:
        yield
        return
    make_record = logging.getLogRecordFactory()

    # Libraries keep their records from the root logger, so the factory is the one place that sees them all.
    def make_and_keep(*arguments: object, **keywords: object) -> logging.LogRecord:
        record = make_record(*arguments, **keywords)
        if record.levelno >= logging.WARNING and not f"{record.name}.".startswith(f"{PACKAGE}."):
            with suppress(TypeError, ValueError):  # Its arguments do not fit its format, as logging will report.
                write_library_warning(record.name, record.getMessage())
        return record

    _log = _Log()
    logging.setLogRecordFactory(make_and_keep)
    try:
        yield
    except errors.RunError as error:
        write(mask_secrets(str(error) if isinstance(error, errors.Stopped) else f"Error: {error}"))
        raise
    except (Exception, KeyboardInterrupt):
        write(mask_secrets(traceback.format_exc()))
        raise
    finally:
        logging.setLogRecordFactory(make_record)
        _log = None


def start_in(folder: Path) -> None:
    """Appends the lines so far to the log in `folder`, and from now on each line as it comes."""
    if _log is not None:
        _log.path = folder.absolute() / NAME
        _log.flush()


def write(text: str) -> None:
    if _log is not None:
        _log.held.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {_STYLES.sub('', text).rstrip()}\n")
        _log.flush()


def write_library_warning(source: str, message: str) -> None:
    text = mask_secrets(f"Warning from {source}: {message}")
    if _log is not None and text not in _log.from_libraries:
        if len(_log.from_libraries) < _MOST_LINES:
            _log.from_libraries.add(text)
        write(text)
