"""Reads the small files that the base was published with, from its folder or from the Hub."""

import json
import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers.dynamic_module_utils import get_relative_import_files
from transformers.utils import cached_file

from ...config import Config
from ...errors import UserError, one_line

logger = logging.getLogger(__name__)

CONFIG = "config.json"
GENERATION = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"

# Not tekken.json, tokenizer.model.v3 or params.json: a server that finds those builds the prompt by their
# publisher's rules, whatever template and tokens were trained.
_TOKENIZER_FILES = (
    TOKENIZER_CONFIG,
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "*.tiktoken",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_LICENSE_FILES = ("LICENSE", "LICENSE.*", "NOTICE", "NOTICE.*", "USE_POLICY.md")
_BESIDE_CONFIG = (GENERATION, *_TOKENIZER_FILES, *_PROCESSOR_FILES, *_LICENSE_FILES)


@dataclass(frozen=True)
class Sources:
    """Where a model was loaded from: folders, or names on the Hub."""

    model: str
    config: str | None = None
    tokenizer: str | None = None
    revision: str | None = None  # Of `model`.
    cache_dir: str | None = None

    @classmethod
    def of(cls, config: Config) -> "Sources":
        names = (config.model_name_or_path, config.config_name, config.tokenizer_name)
        return cls(*names, config.model_revision, config.cache_dir)


@dataclass(frozen=True)
class BaseFiles:
    """Contents by file name. They are held in memory, since the base's folder may change or go during a run."""

    model: dict[str, bytes]
    tokenizer: dict[str, bytes]
    published_together: bool  # Whether the tokenizer's files lay beside this config.json.

    def json(self, name: str) -> dict[str, Any]:
        """Return a fresh copy of a JSON file's settings, or an empty dict if there is no such file."""
        return _parse_json((self.model | self.tokenizer).get(name))


def read_base_files(sources: Sources, model_type: str) -> BaseFiles:
    """Read the base's config, tokenizer, processor and license files. `model_type` is that of the model that trains."""
    config_name, tokenizer_name = sources.config or sources.model, sources.tokenizer or sources.model
    folders = {name: _local_folder(name, sources) for name in {sources.model, config_name, tokenizer_name}}
    model = _read_files(folders[sources.model], (GENERATION, *_LICENSE_FILES))
    config = _read_files(folders[config_name], (CONFIG,))
    # A model that trains as another architecture has no use for these.
    same_architecture = _parse_json(config.get(CONFIG)).get("model_type") == model_type
    if same_architecture:
        model |= config | _read_files(folders[sources.model], _PROCESSOR_FILES)
    tokenizer = _read_files(folders[tokenizer_name], _TOKENIZER_FILES)
    return BaseFiles(model, tokenizer, same_architecture and config_name == tokenizer_name)


def asset_names(folder: Path, with_config: bool) -> list[str]:
    """Return the names of the config, tokenizer, processor, license and remote code files in `folder`."""
    return sorted(_read_files(folder, (CONFIG, *_BESIDE_CONFIG) if with_config else _BESIDE_CONFIG))


def with_json(original: bytes | None, settings: dict[str, Any]) -> bytes:
    """Return `settings` as a JSON file's bytes: `original` itself, if it holds the same."""
    if original is not None and _parse_json(original) == settings:
        return original
    return (json.dumps(settings, indent=2, ensure_ascii=False) + "\n").encode()


def _parse_json(content: bytes | None) -> dict[str, Any]:
    """Return the JSON object, or {} for a missing or damaged file, which the model has then loaded without."""
    with suppress(ValueError):
        settings = json.loads(content or b"{}")
        if isinstance(settings, dict):
            return settings
    return {}


def _local_folder(name: str, sources: Sources) -> Path:
    """Return the folder `name`, or its snapshot in the Hub's cache after fetching the rest of its small files."""
    if Path(name).exists():
        return Path(name)
    revision = sources.revision if name == sources.model else None
    options = {"revision": revision, "cache_dir": sources.cache_dir, "_raise_exceptions_for_missing_entries": False}
    config_file = cached_file(name, CONFIG, **options) or cached_file(name, TOKENIZER_CONFIG, **options)
    snapshot = Path(config_file or cached_file(name, "tokenizer.json", **options)).parent
    patterns = [*_BESIDE_CONFIG, "*.py"]
    try:
        snapshot_download(name, revision=snapshot.name, cache_dir=sources.cache_dir, allow_patterns=patterns)
    except Exception as error:  # Offline, or any failure of the HTTP client. Training needs none of these files.
        logger.info("The export will have only the cached files of %s: %s", name, one_line(error)[:200])
    return snapshot


def _read_files(folder: Path, patterns: Iterable[str]) -> dict[str, bytes]:
    """Return the contents of the files that match `patterns`, and of the remote code that they name, by name."""
    # --config_name may name the file itself.
    if folder.is_file():
        return {CONFIG: folder.read_bytes()}
    try:
        paths = [path for pattern in patterns for path in sorted(folder.glob(pattern)) if path.is_file()]
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        for name in [name for name in files if name.endswith("config.json")]:
            files |= {path.name: path.read_bytes() for path in _remote_code_files(folder, _parse_json(files[name]))}
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}, which goes into the export: {error.strerror}.") from None
    return files


def _remote_code_files(folder: Path, settings: dict[str, Any]) -> list[Path]:
    """Return the modules in auto_map and their imports, which trust_remote_code=True looks for even if unused."""
    entries = settings.get("auto_map") or {}
    paths = []
    for entry in entries.values() if isinstance(entries, dict) else [entries]:
        for reference in entry if isinstance(entry, list) else [entry]:
            module = (reference or "").partition(".")[0]
            path = folder / f"{module}.py"
            if module.isidentifier() and path.is_file():
                paths.append(path)
                with suppress(FileNotFoundError):  # Such code cannot run from the base either.
                    paths += map(Path, get_relative_import_files(path))
    return paths
