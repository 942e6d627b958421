"""Preference pairs, and two oracles for DPO: TRL's trainer, and the textbook's loop on one answer at a time."""

import copy
import random
import tempfile

import torch
import torch.nn.functional as F
from datasets import Dataset
from transformers import AutoTokenizer

from benchmarks.contenders import dpo_trainer
from benchmarks.workloads import in_steps
from tests.support import oracle
from tests.support.rows import turn, write_rows

FIGURES = ("loss", "grad_norm", "rewards/chosen", "rewards/rejected", "rewards/margins")


def write_pairs(path, count, seed=0):
    """Of uneven lengths. Some prompts have a system text or a history, some repeat, and some answers begin alike."""
    draw = random.Random(seed)
    words = ["I", "am", "Steady", "a", "small", "language", "model", "who", "are", "you", "what", "is", "your", "name"]

    def text(most):
        return " ".join(draw.choices(words, k=draw.randint(1, most)))

    system, rows = turn("system", text(12)), []
    for _ in range(count):
        history = [turn("user", text(4)), turn("assistant", text(4))] * draw.randint(0, 1)
        prompt = [system, *history, turn("user", text(8))] if draw.random() < 0.8 or not rows else rows[-1]["prompt"]
        opening = draw.choice(["", "I am "])
        rows.append({"prompt": prompt, "chosen": f"{opening}{text(6)} you", "rejected": f"{opening}{text(6)} name"})
    return write_rows(path, rows)


def steps_of(config):
    """The tokens of each step's pairs. `config` is that of a run in one process."""
    return in_steps(oracle.examples_of(config).train, config, config.global_batch(1))


def train_with_trl(config, model):
    """The log of TRL's DPOTrainer on the same tokens, at a constant learning rate."""
    from trl import DPOConfig

    steps = steps_of(config)
    with tempfile.TemporaryDirectory() as folder:
        arguments = DPOConfig(
            output_dir=folder,
            **{name: getattr(config, name) for name in ("beta", "learning_rate", "lr_scheduler_type", "max_steps")},
            per_device_train_batch_size=len(steps[0]),
            train_sampling_strategy="sequential",
            gradient_checkpointing=False,
            max_length=None,
            bf16=False,
            use_cpu=True,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = dpo_trainer(
            model=model,
            args=arguments,
            train_dataset=Dataset.from_list([pair for step in steps for pair in step]),
            processing_class=AutoTokenizer.from_pretrained(config.model_name_or_path),
        )
        trainer.train()
    return trainer.state.log_history


def log_prob(model, prompt, answer):
    logits = model(input_ids=torch.tensor([prompt + answer]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return -F.cross_entropy(logits, torch.tensor(answer), reduction="none").double().sum()


def margins(model, reference, pairs, beta):
    """Each pair's chosen reward less its rejected one."""

    def reward(pair, side):
        with torch.no_grad():
            before = log_prob(reference, pair["prompt_ids"], pair[side])
        return beta * (log_prob(model, pair["prompt_ids"], pair[side]) - before)

    return torch.stack([reward(pair, "chosen_ids") - reward(pair, "rejected_ids") for pair in pairs])


def train_plainly(config, model):
    """The log of a run at a constant learning rate, for models that TRL does not take."""
    reference, log = copy.deepcopy(model.eval()), []
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=config.learning_rate, weight_decay=0, foreach=False)
    for pairs in steps_of(config):
        loss = -F.logsigmoid(margins(model, reference, pairs, config.beta)).mean()
        loss.backward()
        log.append({"loss": loss.item(), "grad_norm": torch.nn.utils.clip_grad_norm_(trained, 1.0).item()})
        optimizer.step()
        optimizer.zero_grad()
    return log
