"""The flags of LoRA and QLoRA."""

from dataclasses import dataclass

from ..errors import UserError
from .declaration import flag

_NEED_LORA = ("lora_alpha", "lora_dropout", "lora_target_modules", "lora_bias", "merge_lora")


@dataclass(frozen=True, kw_only=True)
class LoraFlags:
    use_lora: bool = flag(False, "Train a LoRA adapter; --lora_r and --q_lora imply it.", group="LoRA")
    lora_r: int | None = flag(None, "Adapter rank: 16.", "lora_rank", least=1)
    lora_alpha: float = flag(32.0, "Adapter scale, divided by the rank.", least=0)
    lora_dropout: float = flag(0.0, "Dropout on the adapter's input.", least=0, below=1)
    lora_target_modules: tuple[str, ...] = flag((), "Layers to adapt: all linear layers of the blocks.")
    lora_bias: str = flag("none", "Biases that train too.", choices=("none", "all", "lora_only"))
    q_lora: bool = flag(False, "Hold the frozen base in 4 bits.")
    merge_lora: bool = flag(False, "Also write the base with the adapter merged in, to OUT/merged.")

    @property
    def lora(self) -> bool:
        return self.use_lora or self.q_lora or self.lora_r is not None

    def _check_lora(self) -> None:
        if self.q_lora and self.lora_bias != "none":
            raise UserError(
                "--lora_bias cannot train under --q_lora: bitsandbytes would round the biases to 16 bits in place."
            )
        given = [f"--{name}" for name in _NEED_LORA if getattr(self, name) != getattr(LoraFlags, name)]
        if given and not self.lora:
            raise UserError(f"Give --use_lora or --lora_r with {', '.join(given)}.")
