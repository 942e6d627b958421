"""Where messages go: one rank speaks, and the libraries keep quiet."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

_PACKAGE = __name__.rsplit(".", 2)[0]  # A copy may sit inside another package.


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        stream = sys.stderr if warning else sys.stdout
        text = ("Warning: " if warning else "") + record.getMessage()
        encoding = getattr(stream, "encoding", None) or "utf-8"
        tqdm.write(text.encode(encoding, "replace").decode(encoding), file=stream)
        stream.flush()


@contextmanager
def console(speaks: bool) -> Iterator[None]:
    logger = logging.getLogger(_PACKAGE)
    handler = _Handler() if speaks else logging.NullHandler()
    before = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before[0])
        logger.propagate = before[1]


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
