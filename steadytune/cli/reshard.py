"""`steadytune checkpoint reshard`: the command line of `standalone/reshard.py`, with our messages and exit statuses."""

import logging
from collections.abc import Sequence

from ..checkpoint.store import is_ours
from ..errors import UserError
from ..standalone import reshard as converter
from .flags import Parser

logger = logging.getLogger(__name__)


def reshard(argv: Sequence[str]) -> None:
    """`argv` are the words after `checkpoint reshard`."""
    parser = Parser(prog="steadytune checkpoint reshard", description=converter.SUMMARY)
    converter.add_arguments(parser)
    given = parser.parse_args(argv)
    if is_ours(given.source):
        raise UserError(f"{given.source} is a steadytune checkpoint. It resumes on any layout as it is.")
    try:
        logger.info(converter.run_command(given))
    except converter.ReshardError as error:
        raise UserError(str(error)) from error
