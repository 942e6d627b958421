"""The flags that name the data and say how it is labelled."""

from dataclasses import dataclass

from ..errors import UserError
from .declaration import flag


@dataclass(frozen=True, kw_only=True)
class DataFlags:
    data_path: tuple[str, ...] = flag((), "Training files or folders.", "train_file", group="Data")
    dataset_name: str | None = flag(None, "A `datasets` name to train on.")
    dataset_config_name: str | None = flag(None, "That dataset's configuration.")
    eval_data_path: tuple[str, ...] = flag((), "Evaluation files or folders.")
    eval_fraction: float = flag(0.0, "Share of the training rows to hold out for evaluation.", least=0, below=1)
    template: str = flag("auto", "auto, vicuna, selfrag, selfrag_critic, tokenizer, or a Jinja file.")
    model_max_length: int | None = flag(
        None, "Tokens kept from the start of an example: 2048, or the context if shorter.", "max_seq_length", least=2
    )
    skip_bad_rows: bool = flag(False, "Drop and count bad rows instead of stopping.")
    preprocessing_num_workers: int | None = flag(None, "Most processes that tokenize: one per core.", least=1)
    overwrite_cache: bool = flag(False, "Tokenize again even if the cache has this data.")

    def _check_data(self) -> None:
        if not (self.data_path or self.dataset_name):
            raise UserError("Name the training data with --data_path or --dataset_name.")
        if self.data_path and self.dataset_name:
            raise UserError("Give --data_path or --dataset_name, not both.")
        if self.dataset_config_name and not self.dataset_name:
            raise UserError("--dataset_config_name needs --dataset_name.")
        if self.eval_data_path and self.eval_fraction:
            raise UserError("Give --eval_data_path or --eval_fraction, not both.")
