"""The flags that name the model and its tokenizer."""

from dataclasses import dataclass

from .declaration import flag


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    model_name_or_path: str = flag("", "Folder or Hub name of a model, or of a LoRA adapter.", group="Model")
    model_revision: str | None = flag(None, "Branch, tag or commit of a model on the Hub: main.")
    tokenizer_name: str | None = flag(None, "Tokenizer, if not the model's own.", "tokenizer_path")
    config_name: str | None = flag(None, "Model configuration, if not the model's own.")
    cache_dir: str | None = flag(None, "Folder for downloads and tokenized data.", written=True)
    trust_remote_code: bool = flag(False, "Run the code that ships with the model.")
    use_special_tokens: bool = flag(
        False, "Add Self-RAG's reflection tokens and mask retrieved passages.", "use_special_token"
    )
    add_tokens: tuple[str, ...] = flag((), "Tokens to add to the vocabulary.")
    neftune_noise_alpha: float | None = flag(None, "Add NEFTune's noise to the embeddings in training; try 5.", least=0)
