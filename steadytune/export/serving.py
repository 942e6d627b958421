"""Which form of an export each server takes, as the card and a run's last lines say it.

The servers cannot be relied on to say so themselves: SGLang 1.0 skips the parts of an adapter that it does not know.
"""

from typing import Any

from ..model.loading.base_model import BaseModelRef

SERVING_A_MODEL = "vLLM, SGLang and llama.cpp's converter take the whole model."
SERVING_IN_FLOAT32 = "To keep it, give vLLM or SGLang --dtype float32, and llama.cpp's converter --outtype f32."
SERVING_CHATML = (
    "The chat template writes tools, calls and reasoning in the form of Hermes and Qwen. To get calls back as calls, "
    "give llama-server `--jinja`, and vLLM `--enable-auto-tool-choice --tool-call-parser hermes`. If the model was "
    "taught to reason, send each answer back with its `reasoning_content`, as in training. vLLM then also needs "
    "`--reasoning-parser deepseek_r1` if `<think>` and `</think>` are tokens of their own, and `olmo3` if not."
)


def serving_an_adapter(settings: Any, base: BaseModelRef, adds_tokens: bool, merged: bool) -> str:
    """`settings` are peft's, and `merged` says that the merged model was written too."""
    beyond_servers = {
        "adapts experts": settings.target_parameters,
        "trains token rows": settings.trainable_token_indices or adds_tokens,
        "trains whole modules": settings.modules_to_save,
        "trains biases": settings.bias != "none",
        "uses DoRA": settings.use_dora,
        "was trained on a 4-bit base": base.quantized,
        "needs the base that it brings": base.altered,
    }
    whole = "the merged model"
    if not merged:
        whole += ", which --merge_lora or `steadytune checkpoint export` writes"
    if reasons := [reason for reason, holds in beyond_servers.items() if holds]:
        return (
            f"The adapter {' and '.join(reasons)}, so load it only with the code on its card. vLLM and SGLang may "
            f"refuse it or compute another model without an error. Give them and llama.cpp {whole}."
        )
    if settings.use_rslora or settings.rank_pattern or settings.alpha_pattern:
        return f"vLLM takes the adapter beside its base. SGLang would scale it wrongly: give it and llama.cpp {whole}."
    return f"vLLM and SGLang take the adapter beside its base. Give llama.cpp {whole}."
