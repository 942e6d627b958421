"""The checks compute in fp32 on any device, while the weights stay as they are stored."""

import pytest
import torch

from steadytune.model.checks.whole_model import check_model
from steadytune.model.loading import lending
from steadytune.model.loading.lending import OneWeightAtATime
from tests.support.families import FAMILIES, stock_model, write_family
from tests.support.probes import PROBE
from tests.support.runs import tiny_model

CPU = torch.device("cpu")


def test_every_tensor_is_lent_to_the_device_and_stays_on_the_host():
    model, meta = tiny_model(vocab_size=640).bfloat16(), torch.device("meta")
    with OneWeightAtATime(model.parameters(), torch.float32, meta, buffers=model.buffers()):
        logits = model(input_ids=PROBE.to(meta)).logits
        assert model.model.rotary_emb.inv_freq.clone().is_meta
    assert (logits.device, logits.dtype) == (meta, torch.float32)
    assert not any(each.is_meta for each in (*model.parameters(), *model.buffers()))


@torch.no_grad()
@pytest.mark.parametrize("bias", [False, True])
def test_a_matrix_that_is_upcast_in_pieces_gives_fp32s_result(monkeypatch, bias):
    monkeypatch.setattr(lending, "_PIECE", 100)
    layer, inputs = torch.nn.Linear(32, 37, bias).bfloat16(), torch.randn(2, 5, 32)
    with OneWeightAtATime(layer.parameters(), torch.float32, CPU):
        outputs = layer(inputs)
    torch.testing.assert_close(outputs, layer.float()(inputs))


def verdict(model):
    try:
        return check_model(model, True, 96, CPU)
    except Exception as error:
        return type(error)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_check_finds_in_16_bit_weights_what_it_finds_in_32(tmp_path, family):
    model = stock_model(write_family(tmp_path, family), family).bfloat16()
    assert verdict(model) == verdict(model.float())
