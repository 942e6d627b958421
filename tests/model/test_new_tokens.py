"""Tokens that a run adds: where their rows start, on new rows and on the spare rows of a padded vocabulary."""

from dataclasses import replace

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import steadytune
from steadytune import UserError
from steadytune.cli import main
from tests.support.checkpoints import stopped_at
from tests.support.commands import paths
from tests.support.rows import write_rows
from tests.support.runs import ENGINES, ROOT, arguments, column, saved_history, spread, tiny_model, train_each
from tests.support.tokenizers import byte_level_tokenizer, write_llama_tokenizer

KNOWN = len(byte_level_tokenizer())
END = KNOWN + 2  # <|eot_id|>, the last of the three tokens of --template llama3.
SMOL = "HuggingFaceTB/SmolLM2-135M"


def pad(model, spare):
    """Give `model` spare rows that are all alike, as Qwen's are."""
    model.resize_token_embeddings(model.config.vocab_size + spare, mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data[-spare:] = layer.weight.data[:-spare].mean(dim=0)
    return model


def write_base(folder, spare=0, **settings):
    model = tiny_model(vocab_size=KNOWN, **settings)
    (pad(model, spare) if spare else model).save_pretrained(folder)
    byte_level_tokenizer().save_pretrained(folder)
    return folder


def exported(folder):
    if (folder / "adapter_config.json").exists():
        return AutoPeftModelForCausalLM.from_pretrained(folder).merge_and_unload()
    return AutoModelForCausalLM.from_pretrained(folder)


def tables(model):
    return [model.get_input_embeddings().weight, model.get_output_embeddings().weight]


def is_beside_eos(model, token):
    eos = byte_level_tokenizer().eos_token_id
    return all(0.8 < torch.cosine_similarity(table[token], table[eos], dim=0) < 0.999 for table in tables(model))


def are_distinct(model, tokens):
    return all(torch.pdist(table[tokens]).min() > 0.1 * table[:KNOWN].norm(dim=1).mean() for table in tables(model))


@pytest.fixture
def barely(config, tmp_path):
    """A run on a padded base whose export still shows the first rows."""
    base = write_base(tmp_path / "padded", spare=9)
    return replace(config, model_name_or_path=base, max_steps=1, learning_rate=1e-9)


@pytest.mark.parametrize("lora", [False, True])
def test_an_end_token_starts_beside_eos_and_spare_rows_start_as_new_ones(barely, tmp_path, lora):
    config = replace(barely, template="llama3", use_lora=lora)
    steadytune.train(config)
    steadytune.train(replace(config, model_name_or_path=write_base(tmp_path / "exact"), output_dir=tmp_path / "grown"))
    padded, grown = exported(tmp_path / "out"), exported(tmp_path / "grown")
    assert is_beside_eos(grown, END) and are_distinct(padded, [KNOWN, KNOWN + 1, END])
    assert len(padded.lm_head.weight) == KNOWN + 9
    torch.testing.assert_close([table[: END + 1] for table in tables(padded)], tables(grown))


@pytest.mark.parametrize("settings", [{}, {"model_type": "phi", "tie_word_embeddings": True}], ids=["plain", "bias"])
def test_a_checkpoint_of_an_adapter_holds_every_row_that_was_initialized(config, tmp_path, settings):
    base = write_base(tmp_path / "base", spare=9, **settings)
    if settings:
        model = AutoModelForCausalLM.from_pretrained(base)
        model.lm_head.bias.data.normal_()
        model.save_pretrained(base)
    flags = {"template": "llama3", "use_lora": True, "max_steps": 3, "save_strategy": "steps", "save_steps": 1}
    config = replace(config, model_name_or_path=base, **flags)
    assert column(steadytune.train(config)) == column(steadytune.train(stopped_at(config, 1, tmp_path / "resumed")))
    assert main(["checkpoint", "export", config.output_dir, str(tmp_path / "merged")]) == 0
    torch.testing.assert_close(tables(exported(tmp_path / "merged")), tables(exported(tmp_path / "out")))


@pytest.mark.parametrize("lora", [False, True])
def test_a_second_stage_keeps_the_first_ones_tokens_and_initializes_its_own(barely, tmp_path, lora):
    first = replace(barely, add_tokens=("<a>",), use_lora=lora, learning_rate=1e-2, warmup_steps=0)
    steadytune.train(replace(first, save_strategy="steps"))
    onward = {"init_from_checkpoint": tmp_path / "out", "output_dir": tmp_path / "second"}
    steadytune.train(replace(first, template="llama3", learning_rate=1e-9, **onward))
    before, after = exported(tmp_path / "out"), exported(tmp_path / "second")
    torch.testing.assert_close(*([table[: KNOWN + 1] for table in tables(model)] for model in (before, after)))
    assert are_distinct(after, list(range(KNOWN + 1, KNOWN + 4)))
    assert is_beside_eos(after, KNOWN + 3)


def test_tokens_on_spare_rows_are_found_in_a_tokenizer_that_the_user_extended(barely, tmp_path):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(["<yes>", "<no>", "<unused>"])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    rows = write_rows(tmp_path / "rows.jsonl", [{"instruction": "Well?", "output": each} for each in ("<yes>", "<no>")])
    steadytune.train(replace(barely, tokenizer_name=tmp_path / "tokenizer", data_path=rows, use_lora=True))
    assert are_distinct(exported(tmp_path / "out"), [KNOWN, KNOWN + 1, KNOWN + 2])


def test_rows_that_the_model_has_learned_stay_though_another_tokenizer_lacks_their_tokens(barely, llama, tmp_path):
    learned = tiny_model(vocab_size=KNOWN + 3)
    learned.save_pretrained(tmp_path / "learned")
    steadytune.train(replace(barely, model_name_or_path=tmp_path / "learned", tokenizer_name=llama, template="llama3"))
    torch.testing.assert_close(tables(exported(tmp_path / "out")), tables(learned))


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_token_that_would_be_decoded_as_other_text_is_refused(config, capsys, dry_run):
    assert main(["train", *arguments(replace(config, add_tokens=("<a>", "crème"), dry_run=dry_run))]) == 2
    assert "crème would be decoded as 'cr\ufffdme'" in capsys.readouterr().err


def test_a_garbled_token_of_another_models_template_is_refused(config, tmp_path):
    source = byte_level_tokenizer(special=["<réponse>"])
    source.chat_template = (
        "{% for m in messages %}<réponse>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}<réponse>assistant\n{% endif %}"
    )
    source.save_pretrained(tmp_path / "source")
    with pytest.raises(UserError, match=r"<réponse> would be decoded as .* Jinja file"):
        steadytune.train(replace(config, chat_template_path=tmp_path / "source", dry_run=True))


@pytest.mark.parametrize(
    ("kind", "tokens"), [("byte-level", ("crème brûlée", "奶酪", " Quark")), ("sentencepiece", ("crème", "Käse"))]
)
def test_tokens_that_are_accepted_are_decoded_as_written(barely, tmp_path, kind, tokens):
    if kind == "sentencepiece":
        tiny_model(vocab_size=32000, bos_token_id=1, eos_token_id=2).save_pretrained(tmp_path / "base")
        barely = replace(barely, model_name_or_path=write_llama_tokenizer(tmp_path / "base"))
    steadytune.train(replace(barely, add_tokens=tokens))
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    text = f"A {tokens[0]} with {tokens[1]}."
    ids = tokenizer.encode(text, add_special_tokens=False)
    assert {*tokenizer.convert_tokens_to_ids(tokens[:2])} <= {*ids} and tokenizer.decode(ids) == text


def test_a_run_that_has_begun_with_a_garbled_token_goes_on(config, tmp_path, monkeypatch):
    config = replace(config, add_tokens=("crème",), max_steps=2, save_strategy="steps", save_steps=1)
    with monkeypatch.context() as as_in_earlier_releases:
        as_in_earlier_releases.setattr("steadytune.training.run.precheck_export", lambda *arguments: None)
        history = steadytune.train(config)
    assert column(steadytune.train(stopped_at(config, 1, tmp_path / "resumed"))) == column(history)


@pytest.mark.full
def test_the_first_rows_do_not_depend_on_the_layout(config, tmp_path):
    config = replace(config, model_name_or_path=write_base(tmp_path / "base", spare=9), template="llama3")
    runs = [spread(replace(config, output_dir=tmp_path / name, **ENGINES[name]), 2) for name in ("zero3", "fsdp")]
    expected = column(steadytune.train(config))
    histories = train_each(2, runs, sharded=True)
    assert [column(history) for history in histories] == [pytest.approx(expected, abs=1e-4)] * 2


QUESTIONS = (
    "Name the capital of Spain.",
    "What colour is grass?",
    "Give the opposite of hot.",
    "Who are you?",
    "How many legs has a dog?",
)


def last_tokens_of_answers(folder):
    model = AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, settings = AutoTokenizer.from_pretrained(folder), GenerationConfig.from_pretrained(folder)
    last = []
    for question in QUESTIONS:
        turns = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**prompt, generation_config=settings, max_new_tokens=40, do_sample=False)
        last.append(tokenizer.decode(ids[0, -1]))
    return last


@pytest.fixture(scope="module")
def padded_smol(tmp_path_factory):
    folder = tmp_path_factory.mktemp("padded")
    pad(AutoModelForCausalLM.from_pretrained(SMOL), 128).save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return folder


def train_default_lora(base, data, out, *flags):
    """Run 40 updates through the command line, and return their losses."""
    common = "--use_lora --max_steps 40 --learning_rate 2e-4 --per_device_train_batch_size 4 --logging_steps 1"
    assert main(["train", *paths(base, data, out), *common.split(), "--use_cpu", *map(str, flags)]) == 0
    return column(saved_history(out))


@pytest.mark.full
@pytest.mark.parametrize(
    "flags", [["--per_device_train_batch_size", 1], ["--bf16"], []], ids=["one_row_an_update", "bf16", "fp32"]
)
def test_smollm2_learns_to_stop_at_an_added_end_token(tmp_path, flags):
    train_default_lora(SMOL, ROOT / "data" / "instructions.jsonl", tmp_path / "out", "--template", "llama3", *flags)
    assert last_tokens_of_answers(tmp_path / "out") == ["<|eot_id|>"] * 5


@pytest.mark.full(keep_first=False)
def test_smollm2_learns_tokens_on_spare_rows_as_well_as_on_new_ones(padded_smol, tmp_path):
    words = {"<animal>": ("dog", "cat", "horse", "cow"), "<fruit>": ("apple", "pear", "plum", "cherry")}
    rows = [{"instruction": word, "output": label} for label, kind in words.items() for word in kind]
    data, flags = write_rows(tmp_path / "rows.jsonl", rows), ("--add_tokens", *words)
    on_new_rows = train_default_lora(SMOL, data, tmp_path / "new", *flags)
    on_spare_rows = train_default_lora(padded_smol, data, tmp_path / "spare", *flags)
    assert on_new_rows[-1] < on_new_rows[0] / 2
    assert on_spare_rows == pytest.approx(on_new_rows, abs=0.02)


@pytest.mark.parametrize("tied", [False, True])
def test_a_given_adapters_padded_embedding_leaves_new_tokens_their_first_rows(config, tmp_path, tied):
    base = tiny_model(vocab_size=640, tie_word_embeddings=tied)
    for table in (base.get_input_embeddings(), base.get_output_embeddings()):
        table.weight.data[603:] = 0
    base.save_pretrained(tmp_path / "base")
    byte_level_tokenizer().save_pretrained(tmp_path / "base")
    first = replace(config, model_name_or_path=tmp_path / "base", use_lora=True, max_steps=1, learning_rate=1e-9)
    steadytune.train(replace(first, lora_modules_to_save=("embed_tokens", "lm_head")))
    flags = {"lora_weight_path": first.output_dir, "add_tokens": ("foo", "bar"), "merge_lora": True}
    steadytune.train(replace(first, output_dir=tmp_path / "second", **flags))
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "second" / "merged")
    tokens = AutoTokenizer.from_pretrained(tmp_path / "second").convert_tokens_to_ids(["foo", "bar"])
    for table in (merged.get_input_embeddings(), merged.get_output_embeddings()):
        assert torch.pdist(table.weight[tokens]).item() > 0.1
