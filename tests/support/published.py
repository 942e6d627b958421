"""Tiny bases in the layouts that their families were published in, before transformers 5, and runs that train them."""

import io
import json
from dataclasses import replace
from functools import cache

import sentencepiece
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers.tokenization_utils_base import generate_merges

from tests.support.runs import TINY, small_run, tiny_model
from tests.support.tokenizers import byte_level_tokenizer, package_folder, sample_lines

CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_LLAMA3 = (
    "{{ bos_token }}{% for message in messages %}{{ '<|start_header_id|>' + message.role + '<|end_header_id|>\n\n' "
    "+ message.content + '<|eot_id|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}"
)
_GEMMA = (
    "{{ bos_token }}{% for message in messages %}{{ '<start_of_turn>' + message.role + '\n' + message.content "
    "+ '<end_of_turn>\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<start_of_turn>assistant\n' }}{% endif %}"
)
_PHI3 = (
    "{% for message in messages %}{{ '<|' + message.role + '|>\n' + message.content + '<|end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\n' }}{% else %}{{ eos_token }}{% endif %}"
)
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_FLAGS = {"lstrip": False, "normalized": False, "rstrip": False, "single_word": False}


def _write_json(path, content):
    path.write_text(json.dumps(content))


def _write_tokenizer(folder, backend, special, adds_bos, list_added=True, **settings):
    backend.add_special_tokens(special)
    if adds_bos:
        bos = settings["bos_token"]
        backend.post_processor = processors.TemplateProcessing(
            f"{bos}:0 $A:0", f"{bos}:0 $A:0 {bos}:1 $B:1", [(bos, backend.token_to_id(bos))]
        )
    specification = json.loads(backend.to_str())
    specification["model"]["merges"] = [" ".join(pair) for pair in specification["model"]["merges"]]
    _write_json(folder / "tokenizer.json", specification)
    named = {name: {"content": token, **_FLAGS} for name, token in settings.items() if name.endswith("_token")}
    _write_json(folder / "special_tokens_map.json", named)
    if list_added:
        added = {backend.token_to_id(token): {"content": token, "special": True, **_FLAGS} for token in special}
        settings["added_tokens_decoder"] = added
    else:
        settings |= {name: {"__type": "AddedToken", **token} for name, token in named.items()}
    _write_json(folder / "tokenizer_config.json", settings)
    ids = {
        f"{name}_id": backend.token_to_id(named[name]["content"]) for name in named.keys() & {"bos_token", "eos_token"}
    }
    return {"vocab_size": backend.get_vocab_size(), "bos_token_id": None} | ids


@cache
def _pieces(proto):
    model = sentencepiece.SentencePieceProcessor(model_proto=proto)
    vocabulary = {model.id_to_piece(index): index for index in range(len(model))}
    return vocabulary, generate_merges(vocabulary, {piece: model.get_score(i) for piece, i in vocabulary.items()})


def _sentencepiece(folder, proto, word_mark_first):
    (folder / "tokenizer.model").write_bytes(proto)
    backend = Tokenizer(models.BPE(*_pieces(proto), unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    if word_mark_first:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), backend.normalizer])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return backend


def _llama_like(folder, more=(), metaspace=False, **settings):
    proto = (package_folder("mistral_common") / "data" / "tokenizer.model.v1").read_bytes()
    backend = _sentencepiece(folder, proto, word_mark_first=True)
    if metaspace:
        backend.normalizer = normalizers.Sequence([])
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    settings = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "legacy": False} | settings
    special = ["<unk>", "<s>", "</s>", *more]
    return _write_tokenizer(folder, backend, special, True, tokenizer_class="LlamaTokenizer", **settings)


def _llama2(folder, _):
    return "llama", _llama_like(folder, list_added=False) | {"rope_scaling": None, "num_key_value_heads": 4}


def _mistral(folder, _):
    return "mistral", _llama_like(folder, metaspace=True, add_prefix_space=True) | {"rope_theta": 1e6}


def _phi3(folder, _):
    more = ["<|endoftext|>", "<|assistant|>", "<|system|>", "<|end|>", "<|user|>"]
    settings = _llama_like(folder, more, eos_token="<|endoftext|>", pad_token="<|endoftext|>", chat_template=_PHI3)
    _write_json(folder / "added_tokens.json", {token: index for index, token in enumerate(more, 32000)})
    scaling = {"type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [1.0, 2.0, 4.0, 8.0]}
    settings |= {"rope_scaling": scaling, "original_max_position_embeddings": 128, "rope_theta": 2e4}
    return "phi3", settings | {"vocab_size": 32064, "sliding_window": 200, "num_key_value_heads": 4}


def _gemma2(folder, _):
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sample_lines()),
        model_writer=proto,
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=False,
        user_defined_symbols=["<mask>", "<start_of_turn>", "<end_of_turn>"],
        **{"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "eos_piece": "<eos>", "bos_piece": "<bos>"},
        num_threads=1,
        minloglevel=2,
    )
    named = {f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos", "unk")}
    special = [*named.values(), "<mask>", "<start_of_turn>", "<end_of_turn>"]
    backend = _sentencepiece(folder, proto.getvalue(), word_mark_first=False)
    settings = _write_tokenizer(
        folder, backend, special, True, tokenizer_class="GemmaTokenizer", chat_template=_GEMMA, **named
    )
    capping = {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 8}
    return "gemma2", settings | capping | {"head_dim": 8, "sliding_window": 128, "rope_theta": 3e4}


def _byte_level(vocabulary, digits, **options):
    if vocabulary is None:
        own = json.loads(byte_level_tokenizer().backend_tokenizer.to_str())["model"]
        vocabulary = own["vocab"], [tuple(pair) for pair in own["merges"]]
    backend = Tokenizer(models.BPE(*vocabulary, **options))
    words = pre_tokenizers.Split(Regex(_WORDS.replace("DIGITS", digits)), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    return backend


def _llama3(folder, vocabularies):
    backend = _byte_level(vocabularies.get("llama-bpe"), r"\p{N}{1,3}", ignore_merges=True)
    special = ["<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
    settings |= {"bos_token": special[0], "eos_token": special[1], "chat_template": _LLAMA3}
    scaling = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope = {"rope_theta": 5e5, "rope_scaling": scaling | {"original_max_position_embeddings": 32}}
    return "llama", _write_tokenizer(folder, backend, special, True, **settings) | rope


def _qwen2(folder, vocabularies):
    backend = _byte_level(vocabularies.get("qwen2"), r"\p{N}")
    backend.normalizer = normalizers.NFC()
    backend.model.save(str(folder))
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    settings = {"tokenizer_class": "Qwen2Tokenizer", "chat_template": CHATML}
    settings = _write_tokenizer(folder, backend, special, False, eos_token=special[0], pad_token=special[0], **settings)
    return "qwen2", settings | {
        "vocab_size": settings["vocab_size"] + 9,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    }


def _qwen3(folder, vocabularies):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    return "qwen3", _qwen2(folder, vocabularies)[1] | {"head_dim": 16, "rope_scaling": scaling}


def write_published(folder, family, vocabularies=None):
    """`vocabularies` may give the real tokens and merges of "llama-bpe" and "qwen2". Small stand-ins serve without."""
    folder.mkdir(parents=True)
    writers = {"llama2": _llama2, "llama3": _llama3, "mistral": _mistral, "gemma2": _gemma2, "phi3": _phi3}
    writers |= {"qwen2": _qwen2, "qwen3": _qwen3}
    model_type, settings = writers[family](folder, vocabularies or {})
    settings = TINY | {"intermediate_size": 64, "rms_norm_eps": 1e-5} | settings
    text = json.dumps(settings)  # transformers adds to the dictionaries that it is given.
    model = tiny_model(model_type, **json.loads(text))
    model.save_pretrained(folder)
    known = {"model_type": model_type, "architectures": [type(model).__name__], "torch_dtype": "float32"}
    _write_json(folder / "config.json", settings | known)
    _write_json(folder / "generation_config.json", {"eos_token_id": settings["eos_token_id"], "max_length": 4096})
    return folder


# For each case: the family, the run's flags, and the token that ends an answer.
CASES = {
    "llama2": ("llama2", {"template": "vicuna"}, "</s>"),
    "llama2_reflecting": ("llama2", {"use_special_tokens": True, "model_max_length": 600}, "</s>"),
    "llama3": ("llama3", {}, "<|eot_id|>"),
    "mistral_chatml": ("mistral", {"add_tokens": ("<|im_start|>", "<|im_end|>"), "template": CHATML}, "<|im_end|>"),
    "qwen2": ("qwen2", {}, "<|im_end|>"),
    "qwen3": ("qwen3", {}, "<|im_end|>"),
    "gemma2": ("gemma2", {}, "<end_of_turn>"),
    "phi3": ("phi3", {}, "<|end|>"),
}


def published_runs(folder, case, chats, vocabularies=None):
    """A full run and a LoRA run with a merge, of two steps each, on a new base."""
    family, flags, _ = CASES[case]
    base = write_published(folder / "base", family, vocabularies)
    if flags.get("template") == CHATML:
        (folder / "chatml.jinja").write_text(CHATML)
        flags = flags | {"template": str(folder / "chatml.jinja")}
    steps = {"max_steps": 2, "warmup_steps": 0, "gradient_accumulation_steps": 2, "model_max_length": 200}
    full = small_run(base, chats, folder / "full", **steps | flags)
    return full, replace(full, output_dir=folder / "adapter", use_lora=True, merge_lora=True)
