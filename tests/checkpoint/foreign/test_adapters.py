"""A stock Trainer's checkpoint of a peft model goes on as that Trainer did, whatever peft has put in its file.

The data is one global batch, so that the data order plays no part.
"""

import shutil
from dataclasses import dataclass, field

import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM

from steadytune import UserError
from tests.support.foreign.stock_models import SIZES, save_tiny, with_lora
from tests.support.foreign.text_runs import stock_loss, train, write_texts
from tests.support.foreign.writers import ON_CPU, in_turn

ROWS, SAVED, LAST, LEARNING_RATE = 4, 2, 5, 2e-2
BASE_TOKENS, TOKENS = SIZES["vocab_size"], SIZES["vocab_size"] + 3
LAYERS, ENDS = ["q_proj", "v_proj"], ["embed_tokens", "lm_head"]


@dataclass(frozen=True)
class Script:
    rows: int = TOKENS  # Of the embedding.
    tokens: int = TOKENS
    tied: bool = False
    lora: dict = field(default_factory=dict)
    flags: dict = field(default_factory=dict)


SCRIPTS = {
    "dora": Script(BASE_TOKENS, BASE_TOKENS, lora={"use_dora": True}, flags={"use_dora": True}),
    "resized": Script(),
    "resized, tied and padded": Script(rows=64, tied=True),
    "resized, with whole tables": Script(lora={"modules_to_save": ENDS}, flags={"lora_modules_to_save": ENDS}),
    "resized, with token rows": Script(lora={"trainable_token_indices": [*range(BASE_TOKENS, TOKENS)]}),
    "resized, with adapted tables": Script(
        lora={"target_modules": LAYERS + ENDS}, flags={"lora_target_modules": LAYERS + ENDS}
    ),
}
QUICK = ("dora", "resized", "resized, with whole tables")


def run_script(script, folder):
    """Returns the flags that resume its checkpoint, the losses of its later updates, the rows, and the model."""
    base = save_tiny(folder / "base", tie_word_embeddings=script.tied)
    data, rows = write_texts(folder / "texts", ROWS, script.tokens)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(script.rows, mean_resizing=False)
    model = with_lora(model, **{"r": 3, "lora_alpha": 6, "target_modules": LAYERS} | script.lora)
    schedule = {"max_steps": LAST, "learning_rate": LEARNING_RATE, "per_device_train_batch_size": ROWS}
    settings = ON_CPU | schedule | {"ddp_backend": None, "save_steps": SAVED}
    tokenizer = transformers.AutoTokenizer.from_pretrained(data["tokenizer_name"])
    trainer = transformers.Trainer(
        model=model,
        args=transformers.TrainingArguments(str(folder / "stock"), **settings),
        train_dataset=[{"input_ids": row.tolist(), "labels": row.tolist()} for row in rows],
        data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),
        processing_class=tokenizer,
    )
    trainer.train()
    flags = {"model_name_or_path": base, "resume_from_checkpoint": folder / "stock" / f"checkpoint-{SAVED}"}
    flags |= {"lora_r": 3, "lora_alpha": 6, "lora_target_modules": LAYERS, "output_dir": folder / "out"}
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return flags | schedule | data | script.flags, losses[SAVED:], rows, model


def stock_run(name, folder):
    return in_turn({name: (run_script, SCRIPTS[name], folder)})[name]


def new_losses(flags):
    log, printed = train(flags)
    assert "moments cannot be recovered" not in printed
    return [entry["loss"] for entry in log if entry["step"] > SAVED]


@pytest.mark.parametrize("name", [pytest.param(n, marks=[] if n in QUICK else [pytest.mark.full]) for n in SCRIPTS])
def test_the_run_follows_trainers_curve_and_its_own_checkpoint_needs_no_other(tmp_path, name):
    flags, expected, rows, model = stock_run(name, tmp_path)
    assert new_losses(flags | {"save_steps": 1}) == pytest.approx(expected, abs=1e-5)

    shutil.rmtree(tmp_path / "stock")
    moved = (tmp_path / "out" / f"checkpoint-{SAVED + 1}").rename(tmp_path / "moved")
    again = flags | {"resume_from_checkpoint": moved, "output_dir": tmp_path / "again"}
    assert new_losses(again) == pytest.approx(expected, abs=1e-5)
    if SCRIPTS[name].rows == SCRIPTS[name].tokens:  # That loader resizes to the tokenizer's length.
        exported = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "again")
        torch.testing.assert_close(stock_loss(exported, rows), stock_loss(model, rows), atol=1e-4, rtol=0)


def test_a_finished_import_without_a_checkpoint_stays_finished(tmp_path):
    flags, expected, _, _ = stock_run("resized, tied and padded", tmp_path)
    shutil.copytree(flags.pop("resume_from_checkpoint"), tmp_path / "out" / f"checkpoint-{SAVED}")
    assert new_losses(flags | {"save_steps": 1}) == pytest.approx(expected, abs=1e-5)
    for step in range(SAVED + 2, LAST + 1):
        shutil.rmtree(tmp_path / "out" / f"checkpoint-{step}")
    (tmp_path / "out" / "adapter_model.safetensors").unlink()
    assert new_losses(flags) == pytest.approx(expected, abs=1e-5)
    for folder in set((tmp_path / "out").glob("checkpoint-*")) - {tmp_path / "out" / f"checkpoint-{SAVED}"}:
        shutil.rmtree(folder)
    assert "already finished" in train(flags)[1]


@pytest.mark.parametrize("name", [pytest.param("resized", marks=pytest.mark.full), "resized, tied and padded"])
def test_the_bases_tokenizer_needs_the_added_tokens_whose_rows_then_train(tmp_path, name):
    flags, expected, _, _ = stock_run(name, tmp_path)
    flags["tokenizer_name"] = write_texts(tmp_path / "base", ROWS)[0]["tokenizer_name"]
    with pytest.raises(UserError, match=r"has 56 tokens.*Give --tokenizer_name"):
        train(flags)
    flags["add_tokens"] = [f"w{index}" for index in range(BASE_TOKENS, TOKENS)]
    with pytest.raises(UserError, match="has --lora_alpha 6"):
        train(flags | {"lora_alpha": 7})
    assert new_losses(flags)[0] == pytest.approx(expected[0], abs=1e-5)
