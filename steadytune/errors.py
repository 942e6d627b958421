"""The ways in which a run ends early without a traceback."""


class RunError(Exception):
    """The run cannot go on, and the message says all there is to say: a full disk, a loss that is not finite."""

    exit_status = 1
    on_every_rank = False  # Set once the ranks have agreed on the error, so that only one of them prints it.


class UserError(RunError):
    """A mistake in the flags, the data or the files that they name."""

    exit_status = 2


class Stopped(RunError):
    """A signal ended the run after a checkpoint was saved."""

    on_every_rank = True

    def __init__(self, message: str, exit_status: int) -> None:
        super().__init__(message)
        self.exit_status = exit_status

    def __reduce__(self) -> tuple[type["Stopped"], tuple[str, int]]:
        return type(self), (str(self), self.exit_status)


def one_line(error: BaseException) -> str:
    """A library's error, to quote inside one of ours."""
    return " ".join(str(error).split()) or type(error).__name__
