"""The tokenizer's files, such that every tool gives the token ids and the chat prompt of training."""

import json
from typing import Any

from tokenizers import Tokenizer

from ..families.other_tools import ADD_BOS_BY_DEFAULT, REBUILT_FOR_PREFIX_SPACE
from .base_files import TOKENIZER_CONFIG, BaseFiles, with_json

_TOKENIZER_JSON = "tokenizer.json"
_SENTENCEPIECE = "tokenizer.model"
_TEMPLATE = "chat_template.jinja"
_PROCESSOR_TEMPLATE = "chat_template.json"
_MORE_TEMPLATES = "additional_chat_templates/"
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")

# The class that takes tokenizer.json as it stands. transformers 5 calls it TokenizersBackend, and knows both names.
_GENERIC_CLASS = "PreTrainedTokenizerFast"

Templates = dict[str, str]  # By name. A single template is called "default".


def tokenizer_files(base: BaseFiles, tokenizer: Any, end_token: int | None, with_config: bool) -> dict[str, bytes]:
    """Return the tokenizer's files by name, with `end_token` as EOS. `with_config`: a config.json lies beside them."""
    files, settings = dict(base.tokenizer), base.json(TOKENIZER_CONFIG)
    tokenizer_json = json.loads(tokenizer.backend_tokenizer.to_str())
    special_tokens = {name: token for name, token in tokenizer.special_tokens_map.items() if name in _NAMED_TOKENS}
    templates = _templates_by_name(tokenizer.chat_template)
    if end_token is not None and end_token != tokenizer.eos_token_id:
        special_tokens["eos_token"] = tokenizer.convert_ids_to_tokens(end_token)
        # A template must go on writing the EOS that it wrote in training. Jinja drops the newline after a tag.
        old_eos = f"{{% set eos_token = {json.dumps(tokenizer.eos_token, ensure_ascii=False)} %}}\n"
        templates = {name: old_eos + text if "eos_token" in text else text for name, text in templates.items()}
        for token in tokenizer_json["added_tokens"]:
            if token["id"] == end_token:
                token["special"] = True

    files[_TOKENIZER_JSON] = _tokenizer_json_bytes(base, tokenizer_json)
    _list_added_tokens(files, settings, tokenizer_json)
    _set_special_tokens(settings, special_tokens)
    if token_map := base.json("special_tokens_map.json"):
        _set_special_tokens(token_map, special_tokens)
        files["special_tokens_map.json"] = with_json(files["special_tokens_map.json"], token_map)
    _set_tokenizer_class(settings, tokenizer, by_model_type=with_config and base.published_together)
    _fix_for_transformers_4(settings, tokenizer, _SENTENCEPIECE in files)
    if "auto_map" not in settings:
        files = {name: content for name, content in files.items() if not name.endswith(".py")}
    files = _with_templates(files, settings, templates, changed=not has_template(base, templates))
    files[TOKENIZER_CONFIG] = with_json(files.get(TOKENIZER_CONFIG), settings)
    return files


def has_template(base: BaseFiles, template: str | Templates | None) -> bool:
    """Return whether the base's files give a tokenizer this chat template."""
    in_files = {
        name.removeprefix(_MORE_TEMPLATES).removesuffix(".jinja"): content.decode()
        for name, content in base.tokenizer.items()
        if name.startswith(_MORE_TEMPLATES)
    }
    if _TEMPLATE in base.tokenizer:
        in_files["default"] = base.tokenizer[_TEMPLATE].decode()
    published = in_files or _templates_by_name(base.json(TOKENIZER_CONFIG).get("chat_template"))
    return published == _templates_by_name(template)


def _templates_by_name(template: Any) -> Templates:
    if isinstance(template, str):
        return {"default": template}
    if isinstance(template, list):
        return {each["name"]: each["template"] for each in template}
    return dict(template or {})


def _with_templates(
    files: dict[str, bytes], settings: dict[str, Any], templates: Templates, changed: bool
) -> dict[str, bytes]:
    """Return `files` with these chat templates, and put them in `settings`, where transformers before 4.47 looks."""
    files = {name: content for name, content in files.items() if not name.endswith(".jinja")}
    if changed:
        files.pop(_PROCESSOR_TEMPLATE, None)  # A processor reads it before chat_template.jinja.
    if list(templates) == ["default"]:
        settings["chat_template"] = templates["default"]
        files[_TEMPLATE] = templates["default"].encode()
    elif templates:  # With no Jinja file, which would hide this list.
        settings["chat_template"] = [{"name": name, "template": source} for name, source in templates.items()]
    return files


def _tokenizer_json_bytes(base: BaseFiles, trained: dict[str, Any]) -> bytes:
    """Return the base's tokenizer.json if that is the tokenizer of training, and else `trained` as JSON.

    They can differ even with no token added. transformers 5 replaces the rules in some tokenizers' files by its own,
    which put no ▁ after a special token. transformers 4 follows the file.
    """
    published = base.json(_TOKENIZER_JSON)
    trained = trained | {name: published.get(name) for name in ("truncation", "padding")}
    if published and json.loads(Tokenizer.from_buffer(base.tokenizer[_TOKENIZER_JSON]).to_str()) == trained:
        return base.tokenizer[_TOKENIZER_JSON]
    merges = published.get("model", {}).get("merges")
    if merges and isinstance(merges[0], str):  # tokenizers before 0.20 reads merges in no other form.
        trained["model"] = trained["model"] | {"merges": [" ".join(pair) for pair in trained["model"]["merges"]]}
    return json.dumps(trained, ensure_ascii=False).encode()


def _list_added_tokens(files: dict[str, bytes], settings: dict[str, Any], tokenizer_json: dict[str, Any]) -> None:
    """Write the added tokens into `settings` and added_tokens.json, for tools that do not read tokenizer.json."""
    added = tokenizer_json["added_tokens"]
    settings["added_tokens_decoder"] = {
        str(token["id"]): {name: value for name, value in token.items() if name != "id"} for token in added
    }
    new_ids = {token["content"]: token["id"] for token in added if token["id"] >= len(tokenizer_json["model"]["vocab"])}
    if new_ids and ("added_tokens.json" in files or _SENTENCEPIECE in files):
        listed = files.get("added_tokens.json")
        files["added_tokens.json"] = with_json(listed, json.loads(listed or b"{}") | new_ids)


def _set_special_tokens(settings: dict[str, Any], special_tokens: dict[str, str]) -> None:
    """Write `special_tokens`, such as eos_token, into `settings`, and keep the entries that agree already."""
    for name, token in special_tokens.items():
        stated = settings.get(name)
        if (stated["content"] if isinstance(stated, dict) else stated) != token:
            settings[name] = token


def _set_tokenizer_class(settings: dict[str, Any], tokenizer: Any, by_model_type: bool) -> None:
    """Set `tokenizer_class` in `settings` so that AutoTokenizer chooses the class that training had.

    transformers 5 overrules the stated class by the model's type. With `by_model_type` it will do so again, and the
    base's class name, which llama.cpp reads too, can stay.
    """
    if tokenizer._auto_class:  # Remote code.
        return
    used, stated = type(tokenizer).__name__, settings.get("tokenizer_class") or ""
    if not by_model_type:
        settings.pop("auto_map", None)
        if stated.removesuffix("Fast") != used:
            stated = settings["tokenizer_class"] = used
    if stated == "TokenizersBackend":
        _set_generic_tokenizer_class(settings)


def _set_generic_tokenizer_class(settings: dict[str, Any]) -> None:
    settings["tokenizer_class"] = _GENERIC_CLASS
    # transformers 4 would add token_type_ids, which `generate` refuses.
    settings.setdefault("model_input_names", ["input_ids", "attention_mask"])


def _fix_for_transformers_4(settings: dict[str, Any], tokenizer: Any, has_sentencepiece: bool) -> None:
    """Mend the settings that transformers 5 ignores or spells anew, and that 4 obeys or cannot read."""
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    stated_class = (settings.get("tokenizer_class") or "").removesuffix("Fast")
    ids = tokenizer.encode("a")
    adds_bos, adds_eos = ids[:1] == [tokenizer.bos_token_id], ids[-1:] == [tokenizer.eos_token_id]
    if settings.get("add_bos_token", stated_class in ADD_BOS_BY_DEFAULT or adds_bos) != adds_bos:
        settings["add_bos_token"] = adds_bos
    if settings.get("add_eos_token", adds_eos) != adds_eos:
        settings["add_eos_token"] = adds_eos
    if stated_class in REBUILT_FOR_PREFIX_SPACE:
        if settings.get("add_prefix_space"):
            del settings["add_prefix_space"]
        elif settings.get("add_prefix_space") is False and not has_sentencepiece:
            _set_generic_tokenizer_class(settings)
