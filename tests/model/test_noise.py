"""NEFTune: the noise has transformers' size, and does not depend on the layout."""

import math
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

import steadytune
from steadytune.data.batching.plan import step_examples
from steadytune.model.objective import Neftune
from tests.support import oracle
from tests.support.checkpoints import on, stopped_at
from tests.support.runs import assert_follows, column, spread, train_each


def test_the_noise_is_uniform_uncorrelated_and_new_for_each_step_row_and_seed():
    example, bound = torch.zeros(300, 400), 5 / math.sqrt(300 * 400)
    noise = Neftune(5, seed=0).noise(0, 0, example) / bound
    assert torch.histc(noise, 10, -1, 1).tolist() == pytest.approx([noise.numel() / 10] * 10, rel=0.04)
    others = [
        Neftune(5, seed).noise(step, row, example) / bound for seed, step, row in torch.eye(3, dtype=int).tolist()
    ]
    for other in (*others, noise.roll(1, 0), noise.roll(1, 1)):
        assert abs((noise * other).mean()) < 0.005


def test_a_run_follows_the_stock_model_with_that_noise_on_any_layout(config, tmp_path, capsys):
    flags = {"neftune_noise_alpha": 5, "max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    config = replace(config, per_device_train_batch_size=3, gradient_accumulation_steps=2, **flags)
    examples = oracle.examples_of(config).train
    order = ((step, examples[index].row) for step in range(4) for index in step_examples(17, 6, config.seed, step))
    model = AutoModelForCausalLM.from_pretrained(config.model_name_or_path)
    model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, output: output + Neftune(5, config.seed).noise(*next(order), output[0])
    )
    expected = oracle.train(config, model)
    assert abs(expected.losses[0] - oracle.train(replace(config, max_steps=1)).losses[0]) > 0.005
    assert_follows(steadytune.train(config), expected, config)
    assert "prefixes are not shared, because NEFTune" in capsys.readouterr().out
    (resumed,) = train_each(2, [spread(stopped_at(config, 2, tmp_path / "two", **on("fsdp")), 2)])
    assert_follows(resumed, expected, config)


def test_evaluation_has_no_noise(config, tmp_path):
    config = replace(config, max_steps=1, eval_fraction=0.2, eval_on_start=True)
    plain = steadytune.train(config)
    noisy = steadytune.train(replace(config, output_dir=tmp_path / "noisy", neftune_noise_alpha=15))
    assert column(noisy, "eval_loss")[0] == pytest.approx(column(plain, "eval_loss")[0], abs=1e-5)
