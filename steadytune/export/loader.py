"""The code that loads an export with the stock libraries. The card prints it, and the export's check runs it."""

import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers.quantizers_utils import should_convert_module

from ..model.architecture import is_linear, meta_device_model
from ..model.families.wrappers import auto_class
from ..model.loading.fingerprint import BaseModelRef
from ..model.loading.quantized import is_four_bit, published_quantization
from ..model.lora.experts import stacked_experts
from ..model.lora.four_bit import quantized_layers

# The class of settings that has transformers dequantize each kind of base. On a GPU it would keep them quantized, and
# peft would add the experts' adapter to their unscaled values, where it has no effect.
_DEQUANTIZING = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}

_FOUR_BITS = """BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype={dtype},
        llm_int8_skip_modules={skipped!r},
    )"""

_ROUNDING_EXPERTS = """\
for name, weight in base.named_parameters():  # Round the experts as training did. transformers holds them in 16 bits.
    if name.endswith({endings!r}):
        packed, state = quantize_4bit(weight.data.contiguous(), quant_type="nf4", compress_statistics=True)
        weight.data = dequantize_4bit(packed, state).view(weight.shape)"""


@dataclass(frozen=True)
class Loader:
    """Source code that loads the export at `path` as `model`."""

    auto_class: str
    arguments: dict[str, str] = field(default_factory=dict)  # For `from_pretrained`, as source code.
    is_adapter: bool = False
    vocab_size: int | None = None  # That the base must grow to.
    rounded_experts: tuple[str, ...] = ()  # The endings of their names.
    four_bit: bool = False

    @classmethod
    def for_model(cls, config: Any, trust_remote_code: bool) -> "Loader":
        return cls(auto_class(config).__name__, {"trust_remote_code": "True"} if trust_remote_code else {})

    @classmethod
    def for_adapter(cls, config: Any, base: BaseModelRef) -> "Loader":
        """Return the loader that loads the base as training held it, then the adapter. `config` is the trained one."""
        loader = replace(cls.for_model(config, base.trust_remote_code), is_adapter=True, four_bit=base.quantized)
        published = {} if base.altered else published_quantization(base.name, base.cache_dir, base.revision)
        if dequantizing := _DEQUANTIZING.get(published.get("quant_method", "")):
            loader = loader.with_arguments(quantization_config=f"{dequantizing}(dequantize=True)")
        elif is_four_bit(published):
            loader = replace(loader, four_bit=True)
        elif base.quantized:
            skipped = _skip_module_patterns(meta_device_model(config, base.trust_remote_code))
            loader = loader.with_arguments(quantization_config=_FOUR_BITS.format(dtype=config.dtype, skipped=skipped))
        if base.quantized and base.quantized_experts:
            stacks = stacked_experts(meta_device_model(config, base.trust_remote_code))
            endings = {".".join(name.split(".")[-2:]) for name in stacks}
            loader = replace(loader, rounded_experts=tuple(sorted(endings)))
        if (rows := config.get_text_config().vocab_size) > base.vocabulary and not base.altered:
            loader = replace(loader, vocab_size=rows)
        return loader

    def with_arguments(self, **source: str) -> "Loader":
        return replace(self, arguments=self.arguments | source)

    @property
    def _loads_base_first(self) -> bool:
        """Return whether the code must load the base apart: peft's one call takes only causal models, as they are."""
        prepared = self.vocab_size or self.four_bit or "quantization_config" in self.arguments
        return self.is_adapter and bool(prepared or self.auto_class != "AutoModelForCausalLM")

    def imports(self) -> str:
        """Return the code's import lines."""
        lines = ["import torch"] if any("torch." in source for source in self.arguments.values()) else []
        if self.rounded_experts:
            lines.append("from bitsandbytes.functional import dequantize_4bit, quantize_4bit")
        from_transformers = [self.auto_class, "AutoTokenizer"]
        if self._loads_base_first:
            lines.append("from peft import PeftConfig, PeftModel")
        elif self.is_adapter:
            lines.append("from peft import AutoPeftModelForCausalLM")
            from_transformers.remove(self.auto_class)
        if quantization := self.arguments.get("quantization_config"):
            from_transformers.append(quantization.partition("(")[0])
        return "\n".join([*lines, f"from transformers import {', '.join(from_transformers)}"])

    def statements(self) -> str:
        """Return the code's lines that load `path` as `model`."""
        arguments = [f"{name}={source}" for name, source in self.arguments.items()]
        if not self._loads_base_first:
            loader = "AutoPeftModelForCausalLM" if self.is_adapter else self.auto_class
            return f"model = {loader}.from_pretrained({', '.join(['path', *arguments])})"
        arguments = ["adapter.base_model_name_or_path", "revision=adapter.revision", *arguments]
        lines = ["adapter = PeftConfig.from_pretrained(path)", f"base = {self.auto_class}.from_pretrained("]
        lines += [*(f"    {argument}," for argument in arguments), ")"]
        if self.rounded_experts:
            lines.append(_ROUNDING_EXPERTS.format(endings=self.rounded_experts))
        if self.vocab_size:
            lines.append(f"base.resize_token_embeddings({self.vocab_size}, mean_resizing=False)")
        return "\n".join([*lines, "model = PeftModel.from_pretrained(base, path)"])

    def load(self, path: Path, cache_dir: str | None, device: torch.device) -> Any:
        """Run the code with no download, and return its model. Raises where the libraries would only warn."""
        loader = self.with_arguments(cache_dir=repr(cache_dir), local_files_only="True", use_kernels="False")
        if self.four_bit:  # bitsandbytes quantizes as it loads, which takes a CPU minutes.
            loader = loader.with_arguments(device_map=repr(str(device)))
        namespace: dict[str, Any] = {"path": str(path)}
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*Found (missing|unexpected) adapter keys")
            exec(f"{loader.imports()}\n{loader.statements()}", namespace)
        model = namespace["model"]
        if not self.is_adapter:
            # transformers fills a missing weight at random and goes on. It marks those that it has read from a file.
            weights = dict(model.named_parameters())
            missing = [name for name, weight in weights.items() if not getattr(weight, "_is_hf_initialized", False)]
            if 0 < len(missing) < len(weights):
                raise KeyError(f"it lacks {missing[0]}")
        return model


def _skip_module_patterns(model: Any) -> list[str]:
    """Return short `llm_int8_skip_modules` patterns for the linear layers that --q_lora does not quantize."""
    quantized = quantized_layers(model)
    skipped: list[str] = []
    for name, layer in model.named_modules():
        if is_linear(layer) and name not in quantized and should_convert_module(name, skipped):
            parts = name.split(".")
            # A whole tower if that will do, and otherwise every layer of this name.
            candidates = [parts[0], ".".join(parts[:2]), parts[-1], name]
            harmless = (each for each in candidates if all(should_convert_module(own, [each]) for own in quantized))
            skipped.append(next(harmless, name))
    return skipped
