"""The flags of the model, its tokenizer and its LoRA adapter."""

import os
from collections.abc import Callable
from dataclasses import dataclass, fields

from ..errors import UserError
from ..file_names import ADAPTER_CONFIG
from .declaration import flag

NO_PARAMETERS = ("none",)


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    model_name_or_path: str = flag("", "Folder or Hub name of a model, or of a LoRA adapter.", group="Model")
    model_revision: str | None = flag(None, "Branch, tag or commit of a model on the Hub. Defaults to main.")
    tokenizer_name: str | None = flag(None, "Tokenizer, if not the model's own.", "tokenizer_path")
    config_name: str | None = flag(None, "Model configuration, if not the model's own.")
    cache_dir: str | None = flag(None, "Folder for downloads and tokenized data.", written=True)
    trust_remote_code: bool = flag(False, "Run the code that ships with the model.")
    use_special_tokens: bool = flag(
        False, "Add Self-RAG's reflection tokens and mask retrieved passages.", "use_special_token"
    )
    add_tokens: tuple[str, ...] = flag((), "Tokens to add to the vocabulary.")
    neftune_noise_alpha: float | None = flag(None, "Add NEFTune's noise to the embeddings in training; try 5.", least=0)


def is_adapter_setting(name: str) -> bool:
    """Return whether the flag `name` is a setting of the LoRA adapter itself."""
    return name.startswith("lora_") or name in ("use_rslora", "use_dora")


@dataclass(frozen=True, kw_only=True)
class LoraFlags:
    use_lora: bool = flag(False, "Train a LoRA adapter; --lora_r and --q_lora imply it.", "use_peft", group="LoRA")
    lora_r: int | None = flag(None, "LoRA rank. Defaults to 16, or less for many 4-bit experts.", "lora_rank", least=1)
    lora_alpha: float = flag(32.0, "LoRA alpha. The update is scaled by alpha / rank.", least=0)
    lora_dropout: float = flag(0.0, "Dropout on the adapter's input, except in stacked experts.", least=0, below=1)
    lora_target_modules: tuple[str, ...] = flag((), "Layers to adapt. Defaults to all-linear and experts, no router.")
    lora_target_parameters: tuple[str, ...] = flag(
        (), "Stacked experts to adapt, such as experts.down_proj, or none. By default the target modules decide."
    )
    lora_modules_to_save: tuple[str, ...] = flag((), "Modules that train in full and are saved with the adapter.")
    lora_bias: str = flag("none", "Biases that train too.", choices=("none", "all", "lora_only"))
    use_rslora: bool = flag(False, "Divide --lora_alpha by the square root of the rank (rank-stabilized LoRA).")
    use_dora: bool = flag(False, "Train each weight's magnitude apart from its direction (DoRA).")
    lora_weight_path: str | None = flag(None, "Continue training this peft adapter, with its own settings.")
    q_lora: bool | None = flag(None, "Quantize the frozen base to 4 bits. A QLoRA adapter implies it.", "load_in_4bit")
    quantize_moe_experts: bool | None = flag(None, "With --q_lora, quantize experts too. On by default.")
    fp8_base: bool = flag(
        False, "Train with the blocks' frozen linear layers in FP8; the adapter is for the 16-bit base."
    )
    merge_lora: bool = flag(False, "Also write the base with the adapter merged in, to OUT/merged.")

    @property
    def lora(self) -> bool:
        """Return whether any flag turns LoRA on."""
        return bool(self.use_lora or self.q_lora or self.lora_r or self.lora_weight_path)

    @property
    def quantizes_experts(self) -> bool:
        return bool(self.q_lora) and self.quantize_moe_experts is not False

    def _check_lora(self, asks_for: Callable[[str], bool]) -> None:
        """Raise if the LoRA flags contradict one another, or are given while LoRA is off."""
        if self.quantize_moe_experts and not self.q_lora:
            raise UserError("Give --q_lora with --quantize_moe_experts.")
        if self.q_lora and self.fp8_base:
            raise UserError("Give --q_lora or --fp8_base, not both.")
        if self.q_lora and self.lora_bias != "none":
            raise UserError(
                "--lora_bias cannot train under --q_lora: bitsandbytes would round the biases to 16 bits in place."
            )
        need_lora = [spec.name for spec in fields(self) if is_adapter_setting(spec.name)]
        given = [f"--{name}" for name in (*need_lora, "merge_lora", "fp8_base") if asks_for(name)]
        folders = [getattr(self, name) for name in ("model_name_or_path", "init_from_checkpoint")]
        from_adapter = any(os.path.isfile(os.path.join(folder, ADAPTER_CONFIG)) for folder in folders if folder)
        if given and not self.lora and not from_adapter:
            raise UserError(f"Give --use_lora or --lora_r with {', '.join(given)}.")
