"""The ranks of a node hold one copy of a base between them, however it had to be converted."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import steadytune
from steadytune.model import prepare
from steadytune.training.step import Stepper
from tests.model.families.test_families import REMOTE
from tests.support.families import FAMILIES, write_family
from tests.support.quantized import LAYOUTS, publish
from tests.support.ranks import on_ranks
from tests.support.runs import ENGINES, column, spread, train_each, write_model
from tests.support.tokenizers import byte_level_tokenizer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sharing needs Linux's memfd")


def mappings():
    """This process's, as the kernel lists them: the addresses, the permissions, the offset, and the file."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, permissions, offset, device, inode, *path = line.split(maxsplit=5)
        addresses = range(*(int(each, 16) for each in addresses.split("-")))
        yield addresses, permissions, int(offset, 16), (device, int(inode), "".join(path))


def backing(tensor):
    """The file that holds a tensor, and the offset in it. Anonymous memory has inode 0."""
    address = tensor.data_ptr()
    addresses, permissions, offset, file = next(each for each in mappings() if address in each[0])
    assert permissions == "rw-p", "a rank's writes must stay its own"
    return file, offset + address - addresses.start


def _train_and_locate(configs):
    """For each run: where its parameters lay once loaded, their memfds that a step still had, and its losses."""
    dist.init_process_group("gloo")
    load, take, found = prepare._load_base, Stepper.train_step, []

    def locating(*arguments):
        model, base = load(*arguments)
        found.append({"places": {name: backing(each) for name, each in model.named_parameters()}})
        return model, base

    def taking(*arguments):
        loaded = {file for file, _ in found[-1]["places"].values() if "memfd" in file[2]}
        found[-1]["left"] = loaded.intersection(file for *_, file in mappings())
        return take(*arguments)

    prepare._load_base, Stepper.train_step = locating, taking
    for config in configs:
        losses = column(steadytune.train(config))
        found[-1]["losses"] = losses
    assert not [link for link in Path("/proc/self/fd").iterdir() if link.exists() and "memfd" in os.readlink(link)]
    return found


def mixture(folder):
    return write_family(folder, "qwen3_moe")


def fp8(folder):
    plain = write_model(folder / "plain", dtype=torch.bfloat16, intermediate_size=32)
    return publish(plain, folder / "base", *LAYOUTS["glm4_moe"])


def four_bit(folder):
    plain, base = write_model(folder / "plain", hidden_size=64, intermediate_size=64), folder / "base"
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    AutoModelForCausalLM.from_pretrained(plain, quantization_config=quantization).save_pretrained(base)
    byte_level_tokenizer().save_pretrained(base)
    return base


def old_pickle(folder):
    """torch cannot map the format that it wrote before 1.6."""
    stored = write_model(folder) / "model.safetensors"
    torch.save(load_file(stored), folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    stored.unlink()
    return folder


def check_shared(config, tmp_path, cases):
    configs = [
        replace(config, model_name_or_path=write(tmp_path / f"base{number}"), max_steps=2, **flags)
        for number, (write, flags) in enumerate(cases)
    ]
    on_two = [spread(replace(each, output_dir=tmp_path / f"two{number}"), 2) for number, each in enumerate(configs)]
    first, second = on_ranks(2, _train_and_locate, on_two)
    for number, (each, one, other) in enumerate(zip(configs, first, second, strict=True)):
        assert not [name for name, ((_, inode, _), _) in one["places"].items() if not inode], "private copies"
        assert one["places"] == other["places"]
        alone = replace(each, output_dir=tmp_path / f"one{number}", fsdp="", deepspeed=None)
        assert one["losses"] == pytest.approx(column(steadytune.train(alone)), abs=1e-4)
    return first


def test_two_ranks_map_the_same_pages_and_follow_one_process(config, tmp_path):
    cases = [(mixture, {"use_lora": True}), (mixture, ENGINES["fsdp"]), (fp8, {})]
    adapter, *whole = check_shared(config, tmp_path, cases)
    copied = {name for name, ((*_, path), _) in adapter["places"].items() if not path.endswith("model.safetensors")}
    assert copied == {name for name in adapter["places"] if ".experts." in name}
    assert not any(each["left"] for each in whole), "the engine has taken its own, so the shared copy is freed"


@pytest.mark.full
def test_other_bases_and_engines_share_too(config, tmp_path):
    cases = [
        (four_bit, {"q_lora": True}),
        (old_pickle, {}),
        (mixture, ENGINES["zero3"]),
        (mixture, {"use_lora": True, **ENGINES["zero2"]}),
    ]
    assert not any(each["left"] for each in check_shared(config, tmp_path, cases)[1:])


@pytest.mark.full
@pytest.mark.parametrize("families", [FAMILIES[-1:], FAMILIES[:-1]], ids=[FAMILIES[-1], "others"])
def test_every_family_shares(config, tmp_path, families):
    cases = [(lambda folder, family=family: write_family(folder, family), {"use_lora": True}) for family in families]
    check_shared(config, tmp_path, cases)


def remote_code(folder, code):
    (write_model(folder) / "own.py").write_text(code)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    settings = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.full
def test_remote_code_is_shared_unless_it_cannot_be_pickled(config, tmp_path):
    without_lambda = REMOTE[: REMOTE.index("        self.model.norm.register")]
    config = replace(config, trust_remote_code=True, max_steps=2)
    runs = [
        replace(config, model_name_or_path=remote_code(tmp_path / name, code), output_dir=tmp_path / f"{name}-out")
        for name, code in [("plain", without_lambda), ("closure", REMOTE)]
    ]
    for run, history in zip(runs, train_each(2, [spread(run, 2) for run in runs]), strict=True):
        log = "".join(path.read_text() for path in Path(run.output_dir).glob("*.log"))
        assert ("cannot share one copy" in log) == (run is runs[1])
        alone = steadytune.train(replace(run, output_dir=f"{run.output_dir}-alone"))
        assert column(history) == pytest.approx(column(alone), abs=1e-4)
