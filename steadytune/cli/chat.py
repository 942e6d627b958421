"""`steadytune chat OUT`: try a trained model in the terminal."""

import argparse
from pathlib import Path

from ..config.declaration import checked_path, json_object
from ..errors import UserError
from ..report.console import quiet_libraries


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help="a run's output folder, or any model's name")
    parser.add_argument("--base", help="an adapter's base model, if not the one that it names")
    parser.add_argument("--system", help="system prompt (the one that every training row had)")
    parser.add_argument("--chat_template_kwargs", default="{}", help="the template's arguments, as JSON (as trained)")
    parser.add_argument("--max_new_tokens", type=int, default=256, help="longest answer (256)")
    parser.add_argument("--trust_remote_code", action="store_true", help="run the model's own code")


def run(args: argparse.Namespace) -> None:
    """Check the arguments, and chat with the model in the terminal."""
    if args.max_new_tokens < 1:
        raise UserError("--max_new_tokens must be at least 1.")
    template_kwargs = json_object("--chat_template_kwargs", args.chat_template_kwargs)
    folder = Path(checked_path("The model's name", args.folder))
    base = None if args.base is None else checked_path("--base", args.base)
    from .conversation import converse, load_generator, make_prompter  # Here, so that --help does not wait for torch.

    with quiet_libraries():
        generator = load_generator(folder, base, args.trust_remote_code)
        prompter = make_prompter(generator.tokenizer, folder, args.system, template_kwargs)
        converse(generator, prompter, args.max_new_tokens)
