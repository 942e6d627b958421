"""Loads InternLM2 and 2.5 as Llamas, which they are but for tensor names and one fused attention projection.

Neither the model nor the tokenizer needs their remote code, which gives wrong results on transformers 5.
"""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import LlamaConfig

MODEL_TYPE = "internlm2"
MARKER = "model.layers.0.attention.wqkv.weight"  # A tensor that only this family's files have.
_SAME_SETTINGS = """vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads
    hidden_act max_position_embeddings initializer_range rms_norm_eps tie_word_embeddings""".split()  # noqa: SIM905
_RENAMED = {
    r"^model\.tok_embeddings\.": "model.embed_tokens.",
    r"^output\.": "lm_head.",
    r"\.attention\.wo\.": ".self_attn.o_proj.",
    r"\.feed_forward\.w1\.": ".mlp.gate_proj.",
    r"\.feed_forward\.w3\.": ".mlp.up_proj.",
    r"\.feed_forward\.w2\.": ".mlp.down_proj.",
    r"\.attention_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
}
LAYER_NAMES = {  # The layers that each published layer becomes.
    "wqkv": ("q_proj", "k_proj", "v_proj"),
    "wo": ("o_proj",),
    "w1": ("gate_proj",),
    "w3": ("up_proj",),
    "w2": ("down_proj",),
}
_WORD_MARK = "▁"
_NAMED_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
_SPECIAL = {"special": True, "normalized": False, "lstrip": False, "rstrip": False, "single_word": False}

FindFile = Callable[[str], Path | None]  # Gives the path of one of the model's files, if it has that file.


def convert_config(raw: Mapping[str, Any]) -> Any:
    """Return the `LlamaConfig` that is equivalent to InternLM2's config.json."""
    scaling = raw.get("rope_scaling") or {}
    rope = {"rope_type": scaling.get("type", "default"), "rope_theta": float(raw.get("rope_theta", 10000))}
    return LlamaConfig(
        **{name: raw[name] for name in _SAME_SETTINGS if name in raw},
        **{f"{name}_token_id": raw.get(f"{name}_token_id") for name in ("bos", "eos", "pad")},
        attention_bias=raw.get("bias", True),
        rope_parameters=rope | ({"factor": float(scaling["factor"])} if scaling else {}),
    )


def convert_weights(stored: Mapping[str, torch.Tensor], config: Any) -> dict[str, torch.Tensor]:
    """Return the weights under Llama's names, with `wqkv` split into copies. The rest stay mapped from the files."""
    groups = config.num_attention_heads // config.num_key_value_heads
    weights = {}
    for key, tensor in stored.items():
        if ".attention.wqkv." in key:
            heads = tensor.view(config.num_key_value_heads, groups + 2, config.head_dim, *tensor.shape[1:])
            for target, part in zip(LAYER_NAMES["wqkv"], heads.split([groups, 1, 1], dim=1), strict=True):
                weights[key.replace("attention.wqkv", f"self_attn.{target}")] = part.reshape(-1, *tensor.shape[1:])
        elif not key.endswith("inv_freq"):
            for pattern, replacement in _RENAMED.items():
                key = re.sub(pattern, replacement, key)
            weights[key] = tensor
    return weights


def has_tokenizer(find: FindFile) -> bool:
    """Return whether the model's files say that its tokenizer is InternLM2's."""
    tokenizer_class = _read_json(find, "tokenizer_config.json").get("tokenizer_class") or ""
    return tokenizer_class.startswith("InternLM2") or _read_json(find, "config.json").get("model_type") == MODEL_TYPE


def load_tokenizer(find: FindFile) -> Any:
    """Build InternLM2's tokenizer from tokenizer.json or tokenizer.model, without its remote code."""
    from transformers import PreTrainedTokenizerFast

    settings = _read_json(find, "tokenizer_config.json")
    spec = _read_json(find, "tokenizer.json")
    if not spec:
        model = find("tokenizer.model")
        if model is None:
            raise ValueError("it has neither tokenizer.model nor tokenizer.json")
        spec = json.loads(_from_sentencepiece(model).to_str())
    _place_added_tokens(spec, settings.get("added_tokens_decoder") or {})

    named = {key: settings.get(key) or default for key, default in _NAMED_TOKENS.items()}
    template = find("chat_template.jinja")
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(spec)),
        chat_template=template.read_text(encoding="utf-8") if template else settings.get("chat_template"),
        add_bos_token=settings.get("add_bos_token", True),
        add_eos_token=settings.get("add_eos_token", False),
        clean_up_tokenization_spaces=False,
        **{key: token["content"] if isinstance(token, dict) else token for key, token in named.items()},
    )


def _read_json(find: FindFile, name: str) -> dict[str, Any]:
    """Return the content of one of the model's JSON files, or {} if it has no such file."""
    path = find(name)
    return json.loads(path.read_bytes()) if path else {}


def _from_sentencepiece(path: Path) -> Tokenizer:
    """Convert a SentencePiece BPE model into a `Tokenizer` that splits text the same way."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    proto = ModelProto.FromString(path.read_bytes())
    rules, kinds = proto.normalizer_spec, ModelProto.SentencePiece
    if proto.trainer_spec.model_type != proto.trainer_spec.BPE:
        raise ValueError("its tokenizer.model is not a BPE model, as InternLM2's is")
    if rules.precompiled_charsmap or rules.remove_extra_whitespaces:
        raise ValueError("its tokenizer.model normalizes text, which InternLM2's does not")

    # SentencePiece joins the neighbours that make the best-scoring piece, wherever they meet in that piece.
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == kinds.NORMAL}
    merges = [
        (piece[:split_at], piece[split_at:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for split_at in range(len(piece) - 1, 0, -1)
        if piece[:split_at] in scores and piece[split_at:] in scores
    ]
    # It takes user-defined pieces whole, longest first, and joins them to nothing.
    whole = sorted((piece.piece for piece in proto.pieces if piece.type == kinds.USER_DEFINED), key=len, reverse=True)
    tokenizer = Tokenizer(
        models.BPE(
            {piece.piece: index for index, piece in enumerate(proto.pieces)},
            merges,
            unk_token=proto.trainer_spec.unk_piece,
            fuse_unk=True,
            byte_fallback=proto.trainer_spec.byte_fallback,
            ignore_merges=bool(whole),
        )
    )
    if whole:
        pattern = "|".join("".join(f"\\x{{{ord(char):x}}}" for char in piece) for piece in whole)
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), "isolated")
    prefix = int(rules.add_dummy_prefix)
    tokenizer.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(_WORD_MARK)] * prefix, normalizers.Replace(" ", _WORD_MARK)]
    )
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(_WORD_MARK, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=prefix)]
    )
    return tokenizer


def _place_added_tokens(spec: dict[str, Any], published: dict[str, dict[str, Any]]) -> None:
    """Edit `spec`, a tokenizer.json, so that each added token has the id that `published` gives it.

    The vocabulary holds placeholders such as [UNUSED_TOKEN_145] at the chat tokens' ids. `tokenizers` ignores the id
    of an added token and appends any that the vocabulary lacks, so they would land past the embedding.
    """
    model = spec["model"]
    pieces = {index: piece for piece, index in model["vocab"].items()}
    added = {token["id"]: token for token in spec["added_tokens"]}
    added |= {int(index): {**_SPECIAL, **token, "id": int(index)} for index, token in published.items()}
    # Files saved through the remote code list the displaced placeholders again, past the embedding.
    existing = {*pieces.values(), *(token["content"] for index, token in added.items() if index in pieces)}
    added = {index: token for index, token in added.items() if index in pieces or token["content"] not in existing}

    vocab = {added[index]["content"] if index in added else piece: index for index, piece in pieces.items()}
    if len(vocab) < len(pieces):
        raise ValueError("its tokenizer_config.json gives a token another id than the vocabulary does")
    pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"])
    model["merges"] = [pair for pair in pairs if all(piece in vocab for piece in (*pair, "".join(pair)))]
    model["vocab"] = vocab
    spec["added_tokens"] = [added[index] for index in sorted(added)]
