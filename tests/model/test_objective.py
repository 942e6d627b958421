"""What the objective gives in evaluation, and how it leaves torch's attention."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from steadytune.data.batching.pack import make_pack
from steadytune.model.checks.whole_model import check_model
from steadytune.model.objective import ForwardMode, Objective
from tests.support.examples import random_examples
from tests.support.families import BALANCED
from tests.support.runs import tiny_model
from tests.support.transforms import recomputation_of

EXAMPLES = random_examples(np.random.default_rng(0), 6)


@pytest.mark.parametrize("packed", [True, False])
@torch.no_grad()
def test_evaluation_gives_the_cross_entropy_alone_and_counts_correct_tokens(packed):
    model = tiny_model("mixtral", **BALANCED | {"vocab_size": 6}).eval()
    loss = correct = 0
    for example in EXAMPLES:
        logits, targets = model(torch.tensor(example.input_ids)[None]).logits[0, :-1], torch.tensor(example.labels[1:])
        loss += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
        correct += (logits.argmax(1) == targets).sum().item()
    assert correct

    objective = Objective(model, ForwardMode(packed)).eval()
    packs = [make_pack(EXAMPLES, True)] if packed else [make_pack([example], False) for example in EXAMPLES]
    assert sum(map(objective, packs)).item() == pytest.approx(loss, rel=1e-5)
    scores = (objective.measure(each, lambda logits, pack: logits.scores(pack.targets, pack.counts)) for each in packs)
    assert sum(scores).tolist() == pytest.approx([loss, correct], rel=1e-5)


@pytest.mark.parametrize("work", ["packed", "unpacked", "function"])
def test_sdpa_never_takes_cudnn_not_even_in_a_recomputed_block(monkeypatch, work):
    allowed, sdpa = [], torch.nn.functional.scaled_dot_product_attention

    def watched(*positional, **named):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return sdpa(*positional, **named)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    torch.backends.cuda.enable_cudnn_sdp(True)
    model, pack = tiny_model(), make_pack(EXAMPLES[:1], False)
    objective = Objective(model, ForwardMode(work == "packed"))
    recomputation_of(model).set(2)
    objective(
        pack if work != "function" else lambda: model(pack.input_ids[None], use_cache=False).logits.sum()
    ).backward()
    assert allowed == [False] * 4


def test_the_check_moves_each_weight_before_it_upcasts_it():
    class Moves(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function is torch.Tensor.to and args[0].dtype == torch.bfloat16 and isinstance(args[1], torch.device):
                moved.add(result.dtype)
            return result

    moved, model = set(), tiny_model().bfloat16()
    with Moves():
        check_model(model, True, 8, torch.device("cpu"))
    assert moved == {torch.bfloat16}
