"""The checks compute in fp32 on any device, while the weights stay as they are stored."""

import pytest
import torch

from steadytune.model.checks.whole_model import check_model
from tests.support.families import FAMILIES, stock_model, write_family

CPU = torch.device("cpu")


def verdict(model):
    try:
        return check_model(model, True, 96, CPU)
    except Exception as error:
        return type(error)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_check_finds_in_16_bit_weights_what_it_finds_in_32(tmp_path, family):
    model = stock_model(write_family(tmp_path, family), family).bfloat16()
    assert verdict(model) == verdict(model.float())
