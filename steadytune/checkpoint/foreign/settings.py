"""What a checkpoint says about the run that wrote it. None of it is needed to resume, so damage only loses it."""

from contextlib import suppress
from pathlib import Path

from ...standalone.reshard import Unreadable, ZeroFiles, load_dict, saved_ranks
from .detect import written_by_trainer


def origin(folder: Path, zero: ZeroFiles | None) -> str:
    """Such as "Trainer under ZeRO-3 on 2 ranks"."""
    words = ["Trainer" if written_by_trainer(folder) else "accelerate"]
    ranks = saved_ranks(folder, zero=None)
    if zero is not None:
        engine = "DeepSpeed"
        with suppress(Unreadable):
            ranks = zero.layout.ranks
            if zero.layout.stage:
                engine = f"ZeRO-{zero.layout.stage}"
        words.append(f"under {engine}")
    elif any(folder.glob("pytorch_model_fsdp*")):
        words.append("under FSDP")
    if ranks is not None and ranks > 1:
        words.append(f"on {ranks} ranks")
    return " ".join(words)


def loss_scale(folder: Path, zero: ZeroFiles | None) -> float | None:
    scale = None
    with suppress(Unreadable):
        if zero is None:
            scale = load_dict(folder / "scaler.pt").get("scale")
        elif zero.engine["ds_config"].get("fp16", {}).get("enabled"):
            scale = getattr(zero.optimizers[0].get("loss_scaler"), "cur_scale", None)
    return float(scale) if scale else None
