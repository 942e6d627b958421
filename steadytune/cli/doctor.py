"""`steadytune doctor`: check a machine before training on it."""

import argparse
from pathlib import Path

from ..config.declaration import path_to_write
from ..errors import UserError

_PARTS = ("links", "folder", "kernels", "engines", "speed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Start it as you start training, with the same launcher and ranks. It downloads nothing."
    parser.add_argument("--output_dir", default=".", help="the folder to try, where runs will write (the current one)")
    parser.add_argument("--json", default="steadytune-doctor.json", help="where the report goes (%(default)s)")
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS, help="the parts to check (all)")
    parser.add_argument("--use_cpu", action="store_true", help="check the CPU even if there is a GPU")
    parser.add_argument("--timeout", type=int, default=120, help="seconds that a rank waits for the others (120)")


def run(args: argparse.Namespace) -> None:
    """Check the arguments, then this machine, and write the report."""
    if args.timeout < 1:
        raise UserError("--timeout must be at least 1.")
    folder = Path(path_to_write("--output_dir", args.output_dir))
    report = Path(path_to_write("--json", args.json))
    from ..doctor import examine

    examine(args.only, folder, report, args.use_cpu, args.timeout)
