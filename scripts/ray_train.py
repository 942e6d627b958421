"""Fine-tune a GPT-NeoX model on plain text under Ray Train, with FSDP2 and activation checkpointing.

    pip install ".[ray]"
    python scripts/ray_train.py --workers 8 --model databricks/dolly-v2-7b --data texts.jsonl --out /shared/dolly

Every worker must see the data and the output folder. A worker that Ray restarts resumes from the newest checkpoint.
"""

import argparse
from pathlib import Path

import ray.train
from ray.train.torch import TorchTrainer

import steadytune
from steadytune.config.declaration import path_to_write


def settings(model: str, data: Path, out: Path, gpu: bool) -> steadytune.Config:
    return steadytune.Config(
        model_name_or_path=model,
        data_path=(str(data.resolve()),),  # Workers run in a folder of Ray's choosing.
        output_dir=str(out.resolve()),
        fsdp="full_shard auto_wrap",
        gradient_checkpointing=True,
        bf16=gpu,
        use_cpu=not gpu,
        per_device_train_batch_size=2,
        num_train_epochs=1,
        learning_rate=2e-5,
        logging_steps=1,
    )


def worker(job: dict[str, steadytune.Config]) -> None:
    history = steadytune.train(job["config"])  # Joins the process group that Ray has set up.
    ray.train.report(history[-1])


def local_path(text: str) -> Path:
    try:
        return Path(path_to_write("--out", text))
    except steadytune.UserError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="databricks/dolly-v2-7b")
    parser.add_argument("--data", type=Path, required=True, help='rows such as {"text": "..."}')
    parser.add_argument("--out", type=local_path, required=True)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--cpu", action="store_true", help="use no GPUs")
    given = parser.parse_args()

    model = str(Path(given.model).resolve()) if Path(given.model).exists() else given.model
    TorchTrainer(
        worker,
        train_loop_config={"config": settings(model, given.data, given.out, gpu=not given.cpu)},
        scaling_config=ray.train.ScalingConfig(num_workers=given.workers, use_gpu=not given.cpu),
        run_config=ray.train.RunConfig(
            storage_path=str(given.out.resolve() / "ray"), failure_config=ray.train.FailureConfig(max_failures=2)
        ),
    ).fit()


if __name__ == "__main__":
    main()
