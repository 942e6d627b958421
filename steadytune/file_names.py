"""The names of the files of models and runs, as transformers, peft and our checkpoints spell them.

They are written out, since importing them from those libraries would make --help wait for torch.
"""

import re
from fnmatch import fnmatchcase

WEIGHTS, PICKLED_WEIGHTS = "model.safetensors", "pytorch_model.bin"
MODEL_FORMATS = (WEIGHTS, PICKLED_WEIGHTS)  # In the order that transformers prefers.
SHARD_PATTERN = "model{suffix}.safetensors"

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ADAPTER_FORMATS = (ADAPTER_WEIGHTS, "adapter_model.bin")

MANIFEST = "manifest.json"
STATE_FILES = "state-*.safetensors"  # One for each rank.
CONSTANTS = "constants.safetensors"  # The tensors of a checkpoint that do not train.
REFERENCE = "reference.safetensors"  # DPO's log-probabilities under the model as the run began.
TRAINER_STATE = "trainer_state.json"
OUTPUT_RECORD = "steadytune_files.json"
RUN_CONFIG = "run_config.yaml"

_SHARD_OR_INDEX = re.compile(r"-\d+-of-\d+(?=\.)|\.index\.json$")
_COMPANIONS = re.compile(
    r"((generation_|adapter_|tokenizer_|\w*processor_)?config|tokenizer|special_tokens_map|added_tokens|vocab)\.json"
    r"|tokenizer\.model|vocab\.txt|merges\.txt|chat_template\.(jinja|json)"
)


def index_name(name: str) -> str:
    """Return the name of the index file that lists the shards of the weights file `name`."""
    return f"{name}.index.json"


def is_weight_file(name: str, formats: tuple[str, ...] = MODEL_FORMATS + ADAPTER_FORMATS) -> bool:
    """Return whether `name` is one of `formats`, the index of its shards, or a shard as transformers names them.

    An index may give its shards any names, which `weight_names` of `checkpoint/files.py` follows.
    """
    return _SHARD_OR_INDEX.sub("", name) in formats


def is_config_or_tokenizer(name: str) -> bool:
    """Return whether `name` is a configuration, tokenizer or template file that loaders read beside the weights."""
    return bool(_COMPANIONS.fullmatch(name))


def is_reserved(name: str) -> bool:
    """Return whether a loader or a run would take a file of this name for one of its own."""
    of_a_run = name in (MANIFEST, CONSTANTS, REFERENCE, TRAINER_STATE, OUTPUT_RECORD) or fnmatchcase(name, STATE_FILES)
    return of_a_run or is_weight_file(name) or is_config_or_tokenizer(name)
