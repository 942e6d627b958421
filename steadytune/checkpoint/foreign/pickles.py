"""Open `torch.save` files without running anything that they name."""

import zipfile
from pathlib import Path
from typing import Any

import torch

from .saved import Unreadable

# Besides tensors, the files hold loss scalers, enums and argument objects, whose class names vary with the release
# and the script. Names that start like these load as `_Inert`, so the real classes are neither imported nor called.
_ALLOWED = (
    "deepspeed.",
    "transformers.",
    "accelerate.",
    "trl.",
    "fastchat.",
    "__main__.",
    "argparse.Namespace",
    "pathlib.",
    "datetime.timedelta",
    "builtins.getattr",  # Early releases of Python 3.11 pickle an enum member as a call to it.
)


class _Inert:
    """Takes any constructor arguments and keeps the pickled attributes."""

    def __init__(self, *args: object) -> None:
        pass


def load_pickle(path: Path) -> Any:
    """The content of `path`, with its tensors memory-mapped."""
    if not path.is_file():
        raise Unreadable(f"{path.name} is missing")
    if not zipfile.is_zipfile(path):
        raise Unreadable(f"{path.name} is cut short, or is not a torch file")
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        refused = sorted(name for name in names if not name.startswith(_ALLOWED))
        if not refused:
            with torch.serialization.safe_globals([(_Inert, name) for name in names]):
                return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        # The message is left out: torch's advises loading with `weights_only=False`.
        raise Unreadable(f"{path.name} is damaged or cannot be loaded safely ({type(error).__name__})") from error
    raise Unreadable(f"{path.name} refers to code that is not on the allow-list ({', '.join(refused)})")


def load_dict(path: Path) -> dict[Any, Any]:
    content = load_pickle(path)
    if not isinstance(content, dict):
        raise Unreadable(f"{path.name} does not hold a state dict")
    return content
