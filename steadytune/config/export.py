"""The flags of the export, and of its upload to the Hugging Face Hub."""

from dataclasses import dataclass

from .declaration import flag

EXPORT_DTYPES = ("auto", "bfloat16", "float16", "float32", "bf16", "fp16", "fp32")


@dataclass(frozen=True, kw_only=True)
class ExportFlags:
    export_dtype: str = flag(
        "auto",
        "Of the whole model, or else of the adapter. auto is the base's, or float32 for an adapter and where rounding "
        "would cost over a tenth of the run's gain.",
        choices=EXPORT_DTYPES,
        group="Export and upload",
    )
    push_to_hub: bool = flag(False, "Upload the final model and its card, but no checkpoint or log.")
    hub_model_id: str | None = flag(None, "The repository, as NAME or OWNER/NAME: the name of OUT.")
    hub_revision: str | None = flag(None, "The branch to upload to: main.")
    hub_private_repo: bool | None = flag(None, "False allows a public repository, and makes a new one public.")
    hub_overwrite: bool = flag(False, "Replace a model in the repository that this run did not upload.")
    hub_token: str | None = flag(None, "A token that may write: HF_TOKEN, or that of `hf auth login`.", secret=True)
