"""Each key of --lr_scheduler_kwargs shapes the schedule as in transformers, or is refused."""

from dataclasses import replace

import pytest
import torch
from transformers import get_scheduler

import steadytune
from steadytune import UserError
from steadytune.schedule import new_plan

WARMUP, TOTAL = 4, 10


def stock_rates(config):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=config.learning_rate)
    scheduler = get_scheduler(config.lr_scheduler_type, optimizer, WARMUP, TOTAL, dict(config.lr_scheduler_kwargs))
    return [config.learning_rate * scheduler.lr_lambdas[0](step) for step in range(TOTAL)]


@pytest.mark.parametrize(
    ("kind", "arguments", "steps_ahead"),
    [
        ("cosine_warmup_with_min_lr", {"min_lr_rate": 0.1, "warmup_lr_rate": 0.5}, 0),
        ("warmup_stable_decay", {"num_decay_steps": 3, "warmup_type": "cosine"}, 1),
        ("warmup_stable_decay", {"num_decay_steps": 3, "min_lr_ratio": 0.2}, 1),
    ],
)
def test_the_warm_up_has_the_shape_that_was_asked_for(config, kind, arguments, steps_ahead):
    config = replace(
        config, lr_scheduler_type=kind, lr_scheduler_kwargs=arguments, warmup_steps=WARMUP, max_steps=TOTAL
    )
    plan, stock = new_plan(config, 17, 1, {}), stock_rates(config)
    expected = stock[steps_ahead : WARMUP + steps_ahead] + stock[WARMUP:]
    assert [plan.learning_rate_at(step) for step in range(TOTAL)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("constant", {"min_lr": 1e-6}),
        ("constant_with_warmup", {"num_warmup_steps": 3}),
        ("cosine", {"last_epoch": 3}),
        ("cosine_warmup_with_min_lr", {"warmup_lr_rate": 0.5, "min_lr_rate": 0.1}),
        ("warmup_stable_decay", {"num_cycles": 2, "num_decay_steps": 3, "decay_type": "linear"}),
    ],
)
def test_a_key_that_would_be_ignored_is_refused(config, kind, arguments):
    config = replace(config, lr_scheduler_type=kind, lr_scheduler_kwargs=arguments, warmup_steps=0, dry_run=True)
    with pytest.raises(UserError, match=next(iter(arguments))):
        steadytune.train(config)
