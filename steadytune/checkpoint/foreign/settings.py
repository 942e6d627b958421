"""What a checkpoint says about the run that wrote it. None of it is needed to resume, so damage only loses it."""

from contextlib import suppress
from pathlib import Path

from ..files import read_json
from .detect import written_by_trainer
from .pickles import load_dict, load_pickle
from .saved import Unreadable
from .zero import Zero


def origin(folder: Path, zero: Zero | None) -> str:
    """Such as "Trainer under ZeRO-3 on 2 ranks"."""
    words, ranks = ["Trainer" if written_by_trainer(folder) else "accelerate"], _ranks(folder)
    if zero is not None:
        engine = "DeepSpeed"
        with suppress(Unreadable):
            engine = f"ZeRO-{zero.stage}" if zero.stage else engine
            ranks = zero.engine.get("dp_world_size", ranks)
        words.append(f"under {engine}")
    elif any(folder.glob("pytorch_model_fsdp*")):
        words.append("under FSDP")
    if ranks is not None and ranks > 1:
        words.append(f"on {ranks} ranks")
    return " ".join(words)


def global_batch(folder: Path, zero: Zero | None) -> int | None:
    with suppress(Unreadable):
        if zero is not None:
            steps, samples = zero.engine.get("global_steps"), zero.engine.get("global_samples")
            size = zero.engine.get("ds_config", {}).get("train_batch_size")
            if isinstance(size, int | float):
                return int(size)
            return samples // steps if steps and samples and samples % steps == 0 else None
        arguments = load_pickle(folder / "training_args.bin")
        # The random-state files would undercount the ranks where each node saved to a disk of its own.
        ranks = getattr(getattr(arguments, "distributed_state", None), "num_processes", None) or _ranks(folder)
        accumulation = getattr(arguments, "gradient_accumulation_steps", None)
        # Trainer's state has the size in use, which `auto_find_batch_size` and DataParallel make differ from the flag.
        batch = read_json(folder / "trainer_state.json").get("train_batch_size")
        if ranks and accumulation and batch:
            return ranks * accumulation * batch
    return None


def loss_scale(folder: Path, zero: Zero | None) -> float | None:
    with suppress(Unreadable):
        scale = zero.loss_scale() if zero is not None else load_dict(folder / "scaler.pt").get("scale")
        return float(scale) if scale else None
    return None


def _ranks(folder: Path) -> int | None:
    return len([*folder.glob("rng_state*.pth"), *folder.glob("random_states_*.pkl")]) or None
