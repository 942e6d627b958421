"""What a trained model computes, in the engine and in stock libraries."""

import sys
from dataclasses import replace

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import steadytune
from steadytune.training import saving
from tests.support.commands import shell

PROBE = torch.tensor([[5, 604, 17, 610, 300, 618, 42]])


def train_and_watch(config, ids):
    """The log history, the logits of the model as it stands in the engine after the last step, and its assets."""
    export, found = saving.export_run, []

    def probed(out, prepared, engine, *others):
        def logits():
            with engine._objective.own_attention():
                return prepared.model(input_ids=ids, use_cache=False).logits.float()

        found.extend([engine.infer(logits), prepared.assets])
        return export(out, prepared, engine, *others)

    saving.export_run = probed
    try:
        return steadytune.train(config), *found
    finally:
        saving.export_run = export


def train_and_probe(config, ids=PROBE):
    return train_and_watch(config, ids)[:2]


def logits_in_a_new_process(folder, ids, *loads):
    """Each load is a class and a path. The process cannot import steadytune."""
    code = f"""
import sys; sys.modules["steadytune"] = None
import torch; from peft import AutoPeftModelForCausalLM; from transformers import AutoModelForCausalLM
models = [globals()[loader].from_pretrained(path) for loader, path in {[(loader, str(path)) for loader, path in loads]}]
torch.save([model(input_ids=torch.tensor({ids.tolist()})).logits.detach() for model in models], "logits.pt")
"""
    shell(sys.executable, "-c", code, cwd=folder)
    return torch.load(folder / "logits.pt")


def stock_lora(config):
    model = AutoModelForCausalLM.from_pretrained(config.model_name_or_path)
    torch.manual_seed(config.seed)
    return get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))


def stock_adapter(run):
    """peft's own fresh adapter, with the settings that a finished run has exported."""
    model = AutoModelForCausalLM.from_pretrained(run.model_name_or_path, attn_implementation="eager")
    torch.manual_seed(run.seed)
    return get_peft_model(model, replace(LoraConfig.from_pretrained(run.output_dir), inference_mode=False))
