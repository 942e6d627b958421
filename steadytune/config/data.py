"""The flags that name the data and say how it is labelled."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import UserError
from .declaration import flag

_MAX_WEIGHT = 1_000


@dataclass(frozen=True, kw_only=True)
class DataFlags:
    data_path: tuple[str, ...] = flag((), "Training files or folders.", "train_file", group="Data")
    data_weights: tuple[float, ...] = flag(
        (), "For each --data_path, how often an epoch uses it: 2 repeats it, 0.5 samples half."
    )
    dataset_name: str | None = flag(None, "A `datasets` name to train on.")
    dataset_config_name: str | None = flag(None, "That dataset's configuration.", "dataset_config")
    dataset_train_split: str = flag("train", "The dataset's split to train on.")
    dataset_test_split: str | None = flag(
        None, "The dataset's split to evaluate on. With --eval_strategy, defaults to test or validation."
    )
    columns: tuple[str, ...] = flag((), "Renames fields, each as OURS=YOURS: instruction=problem output=info.solution.")
    dataset_text_field: str | None = flag(None, "The field to train on as plain text, in rows that are not chats.")
    eval_data_path: tuple[str, ...] = flag((), "Evaluation files or folders.", "validation_file")
    eval_fraction: float = flag(0.0, "Share of the training rows to hold out for evaluation.", least=0, below=1)
    validation_split_percentage: float = flag(
        0.0, "--eval_fraction in percent, used only if no evaluation data is named.", least=0, below=100
    )
    max_train_samples: int | None = flag(None, "Train on only the first N examples, or pairs.", least=1)
    max_eval_samples: int | None = flag(None, "Evaluate on only the first N rows.", least=1)
    template: str = flag(
        "auto",
        "auto, tokenizer, a Jinja file or its text, or a built-in one: alpaca, chatml, llama2, llama3, none, selfrag, "
        "selfrag_critic, tulu, vicuna.",
        "chat_template",
    )
    chat_template_path: str | None = flag(
        None, "A Jinja file, or a model whose chat template, added tokens and EOS token are taken."
    )
    chat_template_kwargs: Mapping[str, Any] | None = flag(
        None, 'Arguments for the template, as JSON: {"enable_thinking": false}. Those in a row win.'
    )
    eos_token: str | None = flag(None, "The EOS token, if not the tokenizer's own.")
    train_on: str = flag("answers", "Which tokens of a chat carry loss.", choices=("answers", "last_answer", "all"))
    drop_reasoning: bool = flag(False, "Train on the answers without their reasoning.")
    tags_in_text: str | None = flag(
        None,
        "Read the template's tags in a text or a prompt as special tokens (a rendered chat) or as characters.",
        choices=("tokens", "characters"),
    )
    model_max_length: int | None = flag(
        None,
        "Truncate each example to this many tokens. Without it, nothing is cut.",
        "max_seq_length",
        "max_length",
        least=2,
    )
    block_size: int | None = flag(None, "Cut plain text into pieces of this many tokens, and lose none.", least=2)
    csv_quotes: str | None = flag(
        None,
        "Read a CSV quote that would span several rows as the start of a quoted cell, or as plain text.",
        choices=("cells", "text"),
    )
    skip_bad_rows: bool = flag(False, "Drop and count bad rows instead of stopping.")
    preprocessing_num_workers: int | None = flag(
        None, "Maximum number of tokenizing processes. Defaults to one per core.", "dataset_num_proc", least=1
    )
    overwrite_cache: bool = flag(False, "Tokenize again even if the cache has this data.")

    def _check_data(self) -> None:
        """Raise if --data_weights does not fit --data_path, or --dataset_config_name has no dataset."""
        if self.dataset_config_name and not self.dataset_name:
            raise UserError("--dataset_config_name needs --dataset_name.")
        weights, sources = self.data_weights, len(self.data_path) or 1
        if not weights:
            return
        if len(weights) != sources:
            raise UserError(f"--data_weights needs one number for each --data_path: {sources}, not {len(weights)}.")
        if not all(0 <= weight <= _MAX_WEIGHT for weight in weights) or not any(weights):
            raise UserError(f"--data_weights must be from 0 to {_MAX_WEIGHT:,}, and one of them above 0.")
