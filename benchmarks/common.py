"""What the benchmarks share: ranks on loopback, memory sampling, random models, and tables.

Importing this must not import transformers, which Unsloth has to precede.
"""

import json
import os
import socket
import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import psutil
import torch

ROOT = Path(__file__).parents[1]
ZERO3 = ROOT / "ds_configs" / "zero3.json"
_SHARD_BYTES = 4 * 10**9


def rank_environments(ranks: int, launched: bool = False) -> list[dict[str, str]]:
    """As torchrun would set them, with the cores divided between the ranks."""
    threads = {"OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // ranks, 1))}
    if ranks == 1 and not launched:
        return [threads]
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(unused.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    shared = os.environ | threads | address | {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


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


def random_tensors(config: Any) -> dict[str, torch.Tensor]:
    """A bf16 state dict without its tied copies. Vectors start as transformers starts them.

    Every matrix is another window on one pool, since drawing billions of numbers would take minutes.
    """
    from steadytune.model.architecture import meta_model

    torch.manual_seed(0)
    model = meta_model(config, False)
    for module in model.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if tensor.ndim < 2:
                vector = torch.zeros(tensor.shape, dtype=tensor.dtype)
                setattr(module, name, torch.nn.Parameter(vector) if tensor.requires_grad else vector)
        module._is_hf_initialized = False
    model.initialize_weights()
    for module in model.modules():
        # Gemma 4 leaves the scale of its attention scores to this norm. At 1, its softmax is so sharp that noise of
        # 1e-7 in the weights moves the second step's loss by 4e-4, and two trainers' losses cannot be compared.
        if getattr(module, "scaling", None) == 1:
            torch.nn.init.constant_(module.q_norm.weight, module.head_dim**-0.5)

    untied = dict(model.named_parameters()) | dict(model.named_buffers())
    tensors = {name: tensor for name, tensor in model.state_dict().items() if name in untied}
    period = 2**24 + 43  # A prime, so that no row of a matrix repeats.
    size = max(tensor.numel() for tensor in tensors.values()) + 997 * len(tensors)
    pool = torch.randn(min(size, period)).mul_(0.02).bfloat16().repeat(-(-size // period))
    return {
        name: pool[index * 997 :][: tensor.numel()].view(tensor.shape) if tensor.is_meta else tensor.bfloat16()
        for index, (name, tensor) in enumerate(tensors.items())
    }


def _write_safetensors(path: Path, tensors: dict[str, torch.Tensor]) -> None:
    """Write bf16 tensors without waiting for the disk. The library would refuse tensors that overlap in memory."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(tensor.reshape(-1).view(torch.uint8).numpy().data for tensor in tensors.values())


def write_random_weights(folder: Path, config: Any) -> None:
    """Write the shards side by side, and last config.json, which so marks a whole model."""
    shards: dict[int, dict[str, torch.Tensor]] = {}
    total = 0
    for name, tensor in random_tensors(config).items():
        shards.setdefault(total // _SHARD_BYTES, {})[name] = tensor
        total += tensor.nbytes
    files = {f"model-{n:05}-of-{len(shards):05}.safetensors": shard for n, shard in enumerate(shards.values(), 1)}
    if len(shards) == 1:
        files = {"model.safetensors": shards[0]}
    else:
        places = {name: file for file, shard in files.items() for name in shard}
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with ThreadPoolExecutor() as threads:
        list(threads.map(_write_safetensors, (folder / file for file in files), files.values()))
    config.save_pretrained(folder)


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def read_rows(path: Path) -> list[Any]:
    text = path.read_text()
    return json.loads(text) if text.lstrip().startswith("[") else [json.loads(line) for line in text.splitlines()]
