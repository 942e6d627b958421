"""Template tokens that pre-training never saw: every kind of run learns to stop at them."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import steadytune
from steadytune import UserError
from steadytune.cli import main
from steadytune.model.new_tokens import untrained_tokens
from tests.support import oracle
from tests.support.checkpoints import stopped_at
from tests.support.runs import ENGINES, column, spread, tiny_model, train_each
from tests.support.tokenizers import byte_level_tokenizer

COPIES = 4


@pytest.mark.parametrize("state", ["trained", "decayed", "drifted together"])
def test_untrained_rows_are_found(state):
    weight = torch.randn(600, 32, generator=torch.Generator().manual_seed(0))
    if state == "decayed":
        weight[9] *= 1e-3
    elif state == "drifted together":
        weight[:5] = weight[9] + 1e-2 * weight[:5]
    assert untrained_tokens([8, 9, 600], weight.bfloat16()) == [9] * (state != "trained")


def test_rows_that_agree_only_in_their_first_columns_are_no_copies():
    weight = torch.randn(9000, 512, generator=torch.Generator().manual_seed(0))
    weight[:5, :256] = weight[8, :256]
    weight[[5, -1]] = weight[9].clone()
    assert untrained_tokens([8, 9], weight) == [9]


@pytest.fixture
def config(config, tmp_path):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(["<|end|>"], special_tokens=True)
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}:\n{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant:\n{% endif %}"
    )
    model = tiny_model(vocab_size=len(tokenizer) + COPIES - 1)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data[-COPIES:] = 0  # As Llama 3's reserved tokens are: no frozen head could tell them apart.
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "base")
    rows = [{"instruction": f"what is {number}", "output": "small"} for number in range(6)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    return replace(config, model_name_or_path=tmp_path / "base", data_path=tmp_path / "rows.json")


def chance_of_stopping(model, config):
    tokenizer = AutoTokenizer.from_pretrained(config.model_name_or_path)
    prompt = tokenizer("user:\nwhat is 3<|end|>assistant:\nsmall", add_special_tokens=False, return_tensors="pt")
    return model(**prompt).logits[0, -1].softmax(-1)[-COPIES:]


def test_a_full_fine_tune_tells_the_end_token_from_its_copies_at_a_low_rate(config, tmp_path):
    config = replace(config, max_steps=8, learning_rate=1e-3, save_strategy="steps", save_steps=6)
    history = steadytune.train(config)
    base, tuned = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("base", "out"))
    end, *copies = chance_of_stopping(tuned, config)
    assert end > 2 * max(copies)
    eos = base.lm_head.weight[base.config.eos_token_id]
    assert torch.cosine_similarity(tuned.lm_head.weight[-COPIES], eos, dim=0) > 0.8
    assert column(steadytune.train(stopped_at(config, 6, tmp_path / "resumed"))) == column(history)


def test_a_checkpoint_of_a_run_that_never_used_them_is_no_way_around(config, tmp_path, capsys):
    first = replace(config, template="vicuna", max_steps=1, save_strategy="steps", learning_rate=1e-6)
    onward = replace(config, init_from_checkpoint=tmp_path / "out", output_dir=tmp_path / "onward", max_steps=1)
    steadytune.train(first)
    with pytest.raises(UserError, match=r"<\|end\|> look untrained in .* --model_name_or_path"):
        steadytune.train(replace(onward, dry_run=True))

    steadytune.train(replace(first, use_lora=True, output_dir=tmp_path / "adapter"))
    onward = replace(onward, init_from_checkpoint=tmp_path / "adapter", use_lora=True, save_strategy="steps")
    steadytune.train(onward)
    assert "<|end|> look untrained, so their rows train" in capsys.readouterr().out
    assert len(column(steadytune.train(replace(onward, max_steps=2)))) == 2
    assert LoraConfig.from_pretrained(onward.output_dir).trainable_token_indices


def test_eval_measures_the_base_as_it_is(config, capsys):
    assert main(["eval", config.model_name_or_path, "--data_path", config.data_path[0], "--use_cpu"]) == 0
    base = AutoModelForCausalLM.from_pretrained(config.model_name_or_path)
    assert f"{oracle.mean_loss(base, list(oracle.examples_of(config).train)):.6f}"[:-2] in capsys.readouterr().out


@pytest.mark.full
def test_the_new_rows_do_not_depend_on_the_layout(config, tmp_path):
    runs = [spread(replace(config, output_dir=tmp_path / name, **ENGINES[name]), 2) for name in ("zero3", "fsdp")]
    expected = column(steadytune.train(config))
    assert [column(history) for history in train_each(2, runs)] == [pytest.approx(expected, abs=1e-4)] * 2


@pytest.mark.parametrize(
    "start", ["new", *(pytest.param(name, marks=pytest.mark.full) for name in ("given", "embed_tokens", "lm_head"))]
)
def test_an_adapter_gets_their_rows_and_learns_to_stop(config, tmp_path, capsys, start):
    flags = {"max_steps": 20, "learning_rate": 3e-2, "save_strategy": "steps", "save_steps": 18, "use_lora": True}
    config = replace(config, **flags)
    if start == "given":
        base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        get_peft_model(base, LoraConfig(target_modules="all-linear")).save_pretrained(tmp_path / "given")
        config = replace(config, lora_weight_path=tmp_path / "given")
    elif start != "new":
        config = replace(config, lora_modules_to_save=start)
    history = steadytune.train(config)
    assert "<|end|> look untrained, so their rows train" in capsys.readouterr().out

    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "out")
    assert chance_of_stopping(adapted, config)[0] > 1.6 / COPIES
    assert column(steadytune.train(stopped_at(config, 18, tmp_path / "resumed"))) == column(history)


def test_a_run_keeps_the_rows_of_the_run_that_it_began_from_once_that_is_gone(config, tmp_path):
    config = replace(config, use_lora=True, save_strategy="steps")
    steadytune.train(replace(config, max_steps=1))
    onward = {"init_from_checkpoint": tmp_path / "out", "output_dir": tmp_path / "onward"}
    steadytune.train(replace(config, max_steps=2, save_steps=2, **onward))
    shutil.rmtree(tmp_path / "out")
    assert len(column(steadytune.train(replace(config, max_steps=3, save_steps=2, **onward)))) == 3
