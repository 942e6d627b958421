"""The ways in which a run ends early without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class RunError(Exception):
    """The run cannot go on, and the message says all there is to say: a full disk, a loss that is not finite."""

    exit_status = 1

    def __init__(self, message: str, on_every_rank: bool = False) -> None:
        super().__init__(message)
        self.on_every_rank = on_every_rank  # The ranks have agreed on the error, so only one of them prints it.


class UserError(RunError):
    """A mistake in the flags, the data or the files that they name."""

    exit_status = 2


class RefusedData(UserError):
    """The data is there, and the rules for reading it refuse it. An earlier version's may not have."""

    training_sources: list[str] | None = None  # The digests of the training files, if those were refused.


class Stopped(RunError):
    """A signal ended the run after a checkpoint was saved."""

    def __init__(self, message: str, exit_status: int = 143) -> None:
        super().__init__(message, on_every_rank=True)
        self.exit_status = exit_status


@contextmanager
def same_on_every_rank() -> Iterator[None]:
    """Mark a `UserError` from the block as raised on every rank, so that only rank 0 prints it."""
    try:
        yield
    except UserError as error:
        error.on_every_rank = True
        raise


def one_line(error: BaseException) -> str:
    """Return the error's message on one line, to quote inside one of ours."""
    return " ".join(str(error).split()) or type(error).__name__


def shortened(message: str, most: int = 600) -> str:
    """Return `message` with its middle cut out if it is longer than `most` characters."""
    return message if len(message) <= most else f"{message[: most // 2]} ... {message[-most // 2 :]}"


def first_few(names: list[str], limit: int = 8) -> str:
    """Join the first `limit` names with commas, and count the rest: "a, b and 3 more"."""
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def type_and_message(error: BaseException) -> str:
    """Return "TypeName: message" on one short line, for an error whose text alone may say little."""
    return f"{type(error).__name__}: {one_line(error)[:300]}"
