"""Seeded random text, made of what trips tokenizers and templates."""

WORDS = (
    *("the", "answer", "is", "Steady", "I am", "42", "3.50", "USER:", " ASSISTANT: ", "### Response:\n", "assistant"),
    *("你好，世界", "こんにちは", "Привет", "مرحبا", "नमस्ते", "café", "e\u0301", "🙂", "👩‍👩‍👧", "🇵🇹"),
    *(" ", " ", " ", "  ", "     ", "\n", "\n\n", "\n\n\n", "\t", "\r\n", "\u00a0", "\u3000"),
    *(".", ",", '"', "'", "\\", "<", ">", "(*)", "{{ x }}", "{% y %}", "[INST]", "[/INST]"),
)


def random_text(rng, extra=(), most=8):
    return "".join(rng.choices((*WORDS, *extra), k=rng.randint(1, most)))
