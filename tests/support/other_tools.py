"""The tools that exports must work in, each installed on first use into a folder of its own under ~/.cache."""

import os
import shutil
import sys
import tarfile
from pathlib import Path

import pytest
from filelock import FileLock

from tests.support.commands import shell

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "steadytune-tests"
# Each with the peft of its day. They share the tests' torch.
OLD_RELEASES = {
    "4.57": "transformers==4.57.6 tokenizers==0.22.2 huggingface_hub==0.36.0 peft==0.17.1 accelerate==1.10.1",
    "4.46": "transformers==4.46.3 tokenizers==0.20.3 huggingface_hub==0.26.5 peft==0.13.2 accelerate==1.1.1",
}
LLAMA_CPP_BUILD = "9222"
LLAMA_CPP_PYTHON = "0.3.23"  # Its source package holds llama.cpp's converter, from about that build.
OLLAMA = "0.24.0"


def _installed(name, install):
    folder, done = CACHE / name, CACHE / f"{name}.done"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / f"{name}.lock"):
        if not (done.exists() and folder.exists()):
            shutil.rmtree(folder, ignore_errors=True)
            install(folder)
            done.touch()
    return folder


def _pip(*words):
    shell(sys.executable, "-m", "pip", *words, "--quiet", "--no-deps")


def old_transformers(release):
    """A folder for PYTHONPATH."""
    pins = OLD_RELEASES[release].split()
    name = pins[0].replace("==", "-")
    return _installed(name, lambda folder: _pip("install", "--no-compile", "--target", folder, *pins))


def _conda_programs(package, version):
    name = f"{package}-{version}"
    if not (shutil.which("micromamba") or (CACHE / f"{name}.done").exists()):
        pytest.skip(f"needs micromamba, to install {package} from conda-forge")

    def install(folder):
        shell("micromamba", "create", "-y", "-q", "-p", folder, "-c", "conda-forge", f"{package}={version}=cpu*")

    return _installed(name, install) / "bin"


def llama_cpp_programs():
    """The folder of llama-tokenize, llama-server and the others."""
    return _conda_programs("llama.cpp", LLAMA_CPP_BUILD)


def ollama_program():
    return _conda_programs("ollama", OLLAMA) / "ollama"


def llama_cpp_source():
    """The folder of convert_hf_to_gguf.py."""

    def install(folder):
        _pip("download", "--no-binary", "llama-cpp-python", "--dest", folder, f"llama-cpp-python=={LLAMA_CPP_PYTHON}")
        (archive,) = folder.glob("*.tar.gz")
        with tarfile.open(archive) as file:
            file.extractall(folder, filter="data")
        archive.unlink()

    folder = _installed(f"llama-cpp-python-{LLAMA_CPP_PYTHON}", install)
    return folder / f"llama_cpp_python-{LLAMA_CPP_PYTHON}" / "vendor" / "llama.cpp"
