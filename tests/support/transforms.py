"""A model on chosen kernels, with no start-up check."""

import torch

from steadytune.engines.replicated import GradientBuckets
from steadytune.model.kernels import fused
from steadytune.model.objective import ForwardMode, Objective
from steadytune.model.parameters import make_resident, trainable_parameters
from steadytune.model.transform import replace_forwards

CPU = torch.device("cpu")


def recomputation_of(model):
    return replace_forwards(model, ForwardMode(packed=True), CPU)


def fuse(model, kernels):
    for module, forward in fused.forwards(model, kernels).items():
        module.forward = forward


def objective_of(model, mode):
    replace_forwards(model, mode, CPU)
    return Objective(model, mode)


def sum_in_place(model):
    """Give the parameters the fp32 sums that they have on one device."""
    GradientBuckets(trainable_parameters(model).values(), ranks=1)
    for parameter in model.parameters():
        make_resident(parameter)
