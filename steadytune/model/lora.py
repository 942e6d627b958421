"""LoRA and QLoRA through peft and bitsandbytes."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from ..config import Config
from ..errors import UserError, one_line
from .architecture import blocks
from .internlm2 import LORA_TARGETS

_DEFAULT_RANK = 16
_FOUR_BITS = {"quant_type": "nf4", "compress_statistics": True}


def add_adapter(model: Any, config: Config, tokens: Sequence[int], from_internlm2: bool) -> Any:
    """Freeze `model` and give it an adapter in fp32. The rows of `tokens` train too, in the embedding and the head."""
    from peft import LoraConfig, get_peft_model

    targets: Any = list(config.lora_target_modules)
    if from_internlm2:
        targets = [name for target in targets for name in LORA_TARGETS.get(target, (target,))]
    if targets in ([], ["all-linear"]):
        targets = "all-linear"
    else:
        names = [f".{name}" for name, _ in model.named_modules()]
        # peft is content if any one target matches.
        if missing := [target for target in targets if not any(name.endswith(f".{target}") for name in names)]:
            present = sorted({name.rpartition(".")[2] for name in linear_layers(model)})
            raise UserError(
                f"--lora_target_modules names {', '.join(missing)}, which this model does not have. "
                f"Its blocks have {', '.join(present)}."
            )
    settings = LoraConfig(
        task_type="CAUSAL_LM",
        r=config.lora_r or _DEFAULT_RANK,
        lora_alpha=int(config.lora_alpha) if float(config.lora_alpha).is_integer() else config.lora_alpha,
        lora_dropout=config.lora_dropout,
        bias=config.lora_bias,
        target_modules=targets,
        **_token_rows(model, tokens, targets),
    )
    torch.manual_seed(config.seed)
    try:
        adapted = get_peft_model(model, settings)
    except ValueError as error:
        raise UserError(f"peft cannot adapt this model: {one_line(error)}") from None
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    for module in adapted.modules():
        # Under autocast peft would widen each adapter's input, only to have it narrowed again into a copy that is kept.
        if hasattr(module, "cast_input_dtype_enabled"):
            module.cast_input_dtype_enabled = False
    return adapted


def _token_rows(model: Any, tokens: Sequence[int], targets: Any) -> dict[str, Any]:
    if not tokens:
        return {}
    names = {module: name for name, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if targets != "all-linear" and any(
        f".{names[end]}".endswith(f".{name}") for end in (embedding, head) for name in targets
    ):
        raise UserError(
            "--lora_target_modules names the embedding or the head, whose rows for the new tokens train in full. "
            "peft cannot do both: leave them out of the flag."
        )
    rows = {names[embedding]: list(tokens)}
    if head.weight is embedding.weight:  # peft carries the rows over to a tied head.
        return {"trainable_token_indices": rows}
    if head.bias is not None:  # peft's token rows leave out the bias, whose new entries would be lost.
        return {"trainable_token_indices": rows, "modules_to_save": [names[head]]}
    return {"trainable_token_indices": rows | {names[head]: list(tokens)}}


def linear_layers(model: nn.Module) -> dict[str, Any]:
    """The linear layers of the blocks, GPT-2's transposed ones included."""
    inside = {module for block in blocks(model) for module in block.modules()}
    return {
        name: module
        for name, module in model.named_modules()
        if module in inside and (isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D")
    }


def require_bitsandbytes() -> None:
    if not find_spec("bitsandbytes"):
        raise UserError("--q_lora needs bitsandbytes. Install it with: pip install bitsandbytes")


def quantize(model: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Replace the blocks' linear layers with 4-bit ones on `device`, one at a time."""
    import bitsandbytes as bnb

    for name, layer in linear_layers(model).items():
        weight = layer.weight.data if isinstance(layer, nn.Linear) else layer.weight.data.t()
        small = bnb.nn.Linear4bit(*reversed(weight.shape), False, dtype, device="meta", **_FOUR_BITS)
        small.weight = bnb.nn.Params4bit(weight.contiguous(), False, module=small, **_FOUR_BITS).to(device)
        small.bias = layer.bias
        # On some CPUs bitsandbytes repacks the weight at the first evaluation, into a form that has no backward.
        small.support_avx512bf16_for_cpu = False
        model.set_submodule(name, small)
    model.is_loaded_in_4bit = True  # peft picks its layers by this.


def as_quantized(layer: Any) -> torch.Tensor:
    """The weight that `quantize` makes a layer compute with."""
    import bitsandbytes.functional as bnb

    transposed = not isinstance(layer, nn.Linear)
    weight = layer.weight.data.t() if transposed else layer.weight.data
    rounded = bnb.dequantize_4bit(*bnb.quantize_4bit(weight.contiguous(), **_FOUR_BITS)).view(weight.shape)
    return rounded.t() if transposed else rounded
