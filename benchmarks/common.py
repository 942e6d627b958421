"""What the benchmarks share: ranks on loopback, memory sampling, random models, and tables."""

import json
import os
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import psutil
import torch

from tests.support import ranks as test_ranks

ROOT = Path(__file__).parents[1]
ZERO3 = ROOT / "ds_configs" / "zero3.json"


def rank_environments(ranks: int, launched: bool = False) -> list[dict[str, str]]:
    """As torchrun would set them, with the cores divided between the ranks."""
    threads = {"OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // ranks, 1))}
    if ranks == 1 and not launched:
        return [threads]
    return [environment | threads for environment in test_ranks.rank_environments(ranks, gpu=True)]


def memory(pid: int | str = "self", field: str = "RssAnon") -> int:
    """Bytes. RssAnon leaves out file-backed pages, which the system can drop."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    except OSError:
        return 0
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith(field)), 0)


class Peak:
    """Samples the anonymous memory of a process and its descendants: the largest one, and their sum."""

    def __init__(self, pid: int | None = None) -> None:
        self._process, self._running = psutil.Process(pid), True
        self.start = self.largest = self.total = memory(self._process.pid)
        self._thread = threading.Thread(target=self._sample)

    def _sample(self) -> None:
        while self._running:
            try:
                pids = [each.pid for each in (self._process, *self._process.children(recursive=True))]
            except psutil.Error:
                return
            for _ in range(20):
                sizes = [memory(pid) for pid in pids]
                self.largest, self.total = max(self.largest, *sizes), max(self.total, sum(sizes))
                time.sleep(0.02)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._running = False
        self._thread.join()


def llama_7b(layers: int) -> Any:
    from transformers import LlamaConfig

    return LlamaConfig(num_hidden_layers=layers, max_position_embeddings=4096, rms_norm_eps=1e-5, dtype=torch.bfloat16)


def write_random_llama(folder: Path, layers: int) -> Path:
    """Llama-2-7B's shape with this many layers, in bf16, and a SentencePiece tokenizer of 32,000 pieces."""
    from tests.support.tokenizers import write_llama_tokenizer

    if not (folder / "config.json").exists():
        write_llama_tokenizer(folder)
        write_random_weights(folder, llama_7b(layers))
    return folder


def write_random_weights(folder: Path, config: Any) -> None:
    from steadytune.checkpoint.files import Entry, write_tensors
    from steadytune.model.architecture import skeleton

    entries = [Entry(name, torch.bfloat16, tuple(p.shape)) for name, p in skeleton(config, False).named_parameters()]
    # Every matrix is another window on one pool, since drawing 6.7 billion numbers would take minutes.
    size = max(entry.size // 2 for entry in entries) + 10**6
    pool = torch.randn(size, generator=torch.Generator().manual_seed(0)).mul_(0.02).bfloat16()
    tensors = (
        pool[index * 997 :][: entry.size // 2].view(entry.shape) if len(entry.shape) == 2 else torch.ones(entry.shape)
        for index, entry in enumerate(entries)
    )
    write_tensors(folder / "model.safetensors", entries, tensors, {})
    config.save_pretrained(folder)


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def read_rows(path: Path) -> list[Any]:
    text = path.read_text()
    return json.loads(text) if text.lstrip().startswith("[") else [json.loads(line) for line in text.splitlines()]
