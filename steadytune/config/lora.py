"""The flags of LoRA and QLoRA."""

import os
from dataclasses import dataclass

from ..errors import UserError
from .declaration import flag

ADAPTER_CONFIG = "adapter_config.json"

_NEED_LORA = (
    "lora_alpha",
    "lora_dropout",
    "lora_target_modules",
    "lora_modules_to_save",
    "lora_bias",
    "use_rslora",
    "use_dora",
    "merge_lora",
)


@dataclass(frozen=True, kw_only=True)
class LoraFlags:
    use_lora: bool = flag(False, "Train a LoRA adapter; --lora_r and --q_lora imply it.", "use_peft", group="LoRA")
    lora_r: int | None = flag(None, "Adapter rank: 16.", "lora_rank", least=1)
    lora_alpha: float = flag(32.0, "Adapter scale, divided by the rank.", least=0)
    lora_dropout: float = flag(0.0, "Dropout on the adapter's input.", least=0, below=1)
    lora_target_modules: tuple[str, ...] = flag((), "Layers to adapt: the blocks' linear layers, but no router.")
    lora_modules_to_save: tuple[str, ...] = flag((), "Modules that train in full and are saved with the adapter.")
    lora_bias: str = flag("none", "Biases that train too.", choices=("none", "all", "lora_only"))
    use_rslora: bool = flag(False, "Divide --lora_alpha by the square root of the rank (rank-stabilized LoRA).")
    use_dora: bool = flag(False, "Train each weight's magnitude apart from its direction (DoRA).")
    lora_weight_path: str | None = flag(None, "Go on training this peft adapter, with its own settings.")
    q_lora: bool = flag(False, "Hold the frozen base in 4 bits.", "load_in_4bit")
    merge_lora: bool = flag(False, "Also write the base with the adapter merged in, to OUT/merged.")

    @property
    def lora(self) -> bool:
        return self.use_lora or self.q_lora or self.lora_r is not None or bool(self.lora_weight_path)

    def _check_lora(self) -> None:
        if self.q_lora and self.lora_bias != "none":
            raise UserError(
                "--lora_bias cannot train under --q_lora: bitsandbytes would round the biases to 16 bits in place."
            )
        given = [f"--{name}" for name in _NEED_LORA if getattr(self, name) != getattr(LoraFlags, name)]
        if given and not self.lora and not self._starts_from_adapter():
            raise UserError(f"Give --use_lora or --lora_r with {', '.join(given)}.")

    def _starts_from_adapter(self) -> bool:
        folders = [getattr(self, name) for name in ("model_name_or_path", "init_from_checkpoint")]
        return any(os.path.isfile(os.path.join(folder, ADAPTER_CONFIG)) for folder in folders if folder)
