"""The comparison of optimizers, rehearsed at a tiny scale."""

from dataclasses import replace

from benchmarks import optimizer


def test_bf16_weights_lose_the_small_updates_that_fp32_weights_keep(config, chats, tmp_path):
    config = replace(config, bf16=True, max_steps=3, learning_rate=1e-5, warmup_steps=0, max_grad_norm=0.1)
    gains = []
    for plain_bf16 in (False, True):
        run = replace(config, output_dir=tmp_path / str(plain_bf16))
        before, after = optimizer._held_out_losses(run, chats, plain_bf16)
        gains.append(before - after)

    fp32, bf16 = gains
    assert 0 < bf16 < fp32 / 2
