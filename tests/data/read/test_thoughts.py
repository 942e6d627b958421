"""Which closing tags end a thought, and which are text."""

import pytest

from steadytune.data.read.thoughts import split_thought

CODE = 'Use text.split("</think>")[-1].'


@pytest.mark.parametrize(
    "text",
    [
        CODE,
        "Use text.split('</think>')[-1], and that's it.",
        'Try `s.replace("Done.</think>Yes", "")`.',
        "re.sub(r'^.*?</think>answer', '', s)",
        "s.replace(/^.*?</think>/, '')",
        "sed 's|.*</think>||'",
        "The tag (</think>) ends it.",
        "The tag **</think>** ends it.",
        "Write “why</think>so”.",
        "Put </think> last.",
        "It ends with </think>",
        "It ends with </think>\n\nThe answer follows.",
        "</think> is the closing tag.",
        "使用</think>标签结束。",
        "Like this:\n```\nwhy\n</think>\n\nanswer\n```\nThat is all.",
        "Like this:\n```\n</think>\n```\nA block opens with ``` too.",
        "Like this:\n~~~\n</think>\n~~~",
        'END = """\n</think>\n"""',
        "Like this:\n\n    why\n    </think>\n",
        "Like this:\n<think>\nwhy\n</think>\n\nanswer",
    ],
)
def test_a_mention_is_text(text):
    assert split_thought(text) is None


@pytest.mark.parametrize("opening", ["", "<think>", "\n<think>\n"])
@pytest.mark.parametrize(
    ("thought", "closing", "rest"),
    [
        ("why", "\n</think>\n\n", "so"),
        ("why", "\r\n</think>\r\n", "so"),
        ("why", "\n</think>", "**So**"),
        ("why", "</think>", "so"),
        ("why", "</think>", ""),
        ("", "</think>\n\n", "so"),
        ("It's 4.", "</think>", "It's 4."),
        ("It is 4.", "</think> ", "Four."),
        ("It is 42", " </think>\n\n", "42."),
        ('A 5" nail.', "</think>", 'Use a 5" nail. Then </think> is text.'),
        ("It is 4.", " </think>\n", "Four."),
        ("所以是四。", "</think>", "答案是四。"),
        ("why", "\n</think>\n\n", CODE),
        (CODE, "\n</think>\n\n", CODE),
        ("They mean `<think>` and </think> here.", "\n</think>\n\n", "so"),
        ("A fence is left open: ```", "\n</think>\n\n", "```\ncode\n```"),
        ("```\n</think>\n```", "\n</think>\n\n", "```\n</think>\n```"),
    ],
)
def test_a_thought_ends_where_a_model_would_end_it(opening, thought, closing, rest):
    assert split_thought(opening + thought + closing + rest)[:2] == (thought, rest)


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("<think> why </think> so", ("why", "so")),
        ('<think> "</think>" it is </think> so', ('"</think>" it is', "so")),
        ('<think>5" tall</think>"Five"', ('5" tall', '"Five"')),
    ],
)
def test_an_opened_thought_ends_somewhere(text, parts):
    assert split_thought(text)[:2] == parts
