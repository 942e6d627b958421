"""Counts what one step of a real trainer issues, as rank 0 of 8 in torch's fake process group.

ledger.py starts this as a script. It reads a JSON list of jobs, and writes a line of counts for each.
"""

import gc
import json
import multiprocessing
import os
import sys
from collections import Counter
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

RANKS = 8
_STEPS = 4  # At most two to warm up, one to count, and the beginning of the next.
_OTHERS = (RANKS - 1) / RANKS
# For each collective: which argument is the whole tensor, and how many times its bytes a rank sends in a ring.
_COLLECTIVES = {
    "allreduce_": (0, 2 * _OTHERS),
    "allreduce_coalesced_": (0, 2 * _OTHERS),
    "_allgather_base_": (0, _OTHERS),
    "allgather_": (0, _OTHERS),
    "allgather_into_tensor_coalesced_": (0, _OTHERS),
    "_reduce_scatter_base_": (1, _OTHERS),
    "reduce_scatter_": (1, _OTHERS),
    "reduce_scatter_tensor_coalesced_": (1, _OTHERS),
    "broadcast_": (0, _OTHERS),
    "reduce_": (0, _OTHERS),
    "barrier": (0, 0),
}
# Passes over the causal half of the scores. The backward pass computes them again, and then four gradients.
_ATTENTION = {
    "_scaled_dot_product_flash_attention_for_cpu": 2,
    "_scaled_dot_product_flash_attention_for_cpu_backward": 5,
}
_SLOW_IMPORTS = (
    "datasets",
    "deepspeed.compile.backend",
    "peft",
    "torch.distributed.fsdp",
    "torch.utils.cpp_extension",
    "transformers.models.llama.modeling_llama",
)


@dataclass(frozen=True)
class Job:
    trainer: str  # steadytune or trl
    model: str
    data: str
    out: str
    examples: int  # Of one step, over all ranks.
    length: int
    micro_batch: int  # Examples.
    engine: dict[str, Any]  # The flag that names it.
    recompute: bool
    choice: dict[str, Any] | None = None  # In place of what --auto_fit would measure its way to.


class Counted(BaseException):
    """Ends the run. It is no Exception, so that no trainer takes it for a failure to recover from."""


class StepCounter(TorchDispatchMode):
    """Counts the first step that begins after two micro-batches, which ZeRO-3 spends on learning the modules' order.

    It knows nothing of the trainer: a step begins where the embedding first runs after the optimizer has.
    """

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self._micro_batches, self._updated, self._counting = 0, False, False
        register_optimizer_step_post_hook(self._after_update)
        register_module_forward_pre_hook(self._before_module)
        kernel = torch._fused_adamw_  # A trainer may call this without torch's optimizer.
        torch._fused_adamw_ = lambda *given, **named: self._after_update() or kernel(*given, **named)

    def _after_update(self, *_: Any) -> None:
        self._updated = True

    def _before_module(self, module: torch.nn.Module, _: Any) -> None:
        if not isinstance(module, torch.nn.Embedding):
            return
        if self._updated and self._counting:
            self.__exit__(None, None, None)
            raise Counted
        if self._updated and self._micro_batches >= 2:
            self._counting = True
            self.__enter__()  # No earlier, because watching every operation is slow.
        self._micro_batches, self._updated = self._micro_batches + 1, False

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._count(function.namespace, function.overloadpacket.__name__, args)
        return function(*args, **kwargs or {})

    def _count(self, namespace: str, name: str, args: Any) -> None:
        if "c10d" in namespace:
            whole, sent = _COLLECTIVES[name]  # One that is not listed must not go uncounted.
            self.counts["collectives"] += 1
            self.counts["bytes"] += sent * sum(tensor.nbytes for tensor in tree_leaves(args[whole]))
        elif name == "embedding":
            self.counts["micro_batches"] += 1
        elif name in ("mm", "addmm", "addmm_", "bmm"):
            left, right = [each for each in args if torch.is_tensor(each)][-2:]
            self.counts["flops"] += 2 * left.numel() * right.shape[-1]
        elif name in _ATTENTION:
            query = args[0]  # In the backward pass this is the output's gradient, which has its shape.
            self.counts["flops"] += _ATTENTION[name] * query.numel() * query.shape[-2]


def join_fake_group() -> None:
    """Every other rank is taken to be like this one, also in what it says over the groups for decisions."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS))
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    new_group = dist.new_group

    def fake_group(ranks: Any = None, **options: Any) -> Any:
        return new_group(ranks, **options | {"backend": "fake"})

    def all_gather_object(values: list[Any], value: Any, group: Any = None) -> None:
        values[:] = [value] * len(values)

    dist.new_group, dist.all_gather_object = fake_group, all_gather_object


def train_with_steadytune(job: Job) -> None:
    import steadytune

    if job.choice:
        _impose(job.choice)
    config = steadytune.Config(
        model_name_or_path=job.model,
        data_path=(job.data,),
        output_dir=job.out,
        cache_dir=job.out,
        model_max_length=job.length,
        per_device_train_batch_size=job.micro_batch,
        gradient_accumulation_steps=job.examples // (RANKS * job.micro_batch),
        gradient_checkpointing=job.recompute,
        share_prefixes=False,
        bf16=True,
        max_steps=_STEPS,
        use_cpu=True,
        preprocessing_num_workers=1,
        **job.engine,
    )
    steadytune.train(config)


def _impose(choice: dict[str, Any]) -> None:
    """As --auto_fit does once it has chosen. The batch flags then set only the global batch."""
    from steadytune.training import hardware

    build_engine, make_batcher = hardware.build_engine, hardware.make_batcher

    def batch_as_chosen(examples: Any, per_device: int, data: Any, model: Any, world: Any) -> Any:
        model.recomputation.set(choice["recomputed"])
        return make_batcher(examples, per_device, data, model, world).resized(choice["tokens"])

    def build_as_chosen(objective: Any, *others: Any) -> Any:
        engine = build_engine(objective, *others)
        engine.keep(choice["keep_weights"], choice["keep_gradients"])
        return engine

    hardware.build_engine, hardware.make_batcher = build_as_chosen, batch_as_chosen


def train_with_trl(job: Job) -> None:
    from accelerate import PartialState
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    from steadytune.engines.zero.engine import import_deepspeed

    import_deepspeed(torch.device("cpu"))
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"  # Without a GPU, accelerate would not see its ranks.
    PartialState(backend="gloo")
    settings = SFTConfig(
        output_dir=job.out,
        per_device_train_batch_size=job.micro_batch,
        gradient_accumulation_steps=job.examples // (RANKS * job.micro_batch),
        gradient_checkpointing=job.recompute,
        deepspeed=json.loads(job.engine["deepspeed"]),
        ddp_backend="gloo",
        optim="adamw_torch_fused",
        bf16=True,
        max_steps=_STEPS,
        use_cpu=True,
        report_to="none",
    )
    rows = [{"input_ids": list(range(job.length))} for _ in range(_STEPS * job.examples)]
    model, tokenizer = AutoModelForCausalLM.from_pretrained(job.model), AutoTokenizer.from_pretrained(job.model)
    SFTTrainer(model, settings, train_dataset=Dataset.from_list(rows), processing_class=tokenizer).train()


def count(job: Job) -> dict[str, float]:
    join_fake_group()
    counter = StepCounter()
    try:
        {"steadytune": train_with_steadytune, "trl": train_with_trl}[job.trainer](job)
    except Counted:
        return dict(counter.counts)
    raise RuntimeError(f"The trainer ended before a step was counted: {job}")


def main() -> None:
    jobs_file, counts_file = map(Path, sys.argv[1:])
    jobs = [Job(**job) for job in json.loads(jobs_file.read_text())]
    os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    # A run that is cut short leaves hooks and groups behind, so each has a fork of its own, with the imports done.
    for name in _SLOW_IMPORTS:
        import_module(name)
    if any(job.trainer == "trl" for job in jobs):
        import_module("trl.trainer.sft_trainer")
    gc.freeze()  # DeepSpeed collects garbage dozens of times as it starts.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool, counts_file.open("w") as file:
        for counts in pool.imap(count, jobs):
            print(json.dumps(counts), file=file, flush=True)


if __name__ == "__main__":
    main()
