"""A tag that the model only quotes does nothing."""

import json
from contextlib import closing

import pytest

from pintpot.chat import ToolCall
from pintpot.chat.output.reader import Output
from tests.chat.guided.test_guide import Model
from tests.chat.test_calls import CALL, OPEN, parse
from tests.support.tools import STRING, tool

JSON_CALL = f"<tool_call>{json.dumps({'name': 'f', 'arguments': {'a': 'x'}})}</tool_call>"
BARE = CALL.removeprefix("<tool_call>\n").removesuffix("\n</tool_call>")
REAL = [ToolCall("f", {"a": "x"})]
EXAMPLES = [
    *(f"Like this:\n\n```\n{call}\n```" for call in (CALL, BARE, JSON_CALL, f"{CALL}\n{CALL}")),
    f"```xml\n{CALL}\n```\n\nI have not run it.",
    f"~~~\n{CALL}\n~~~\nNot run.",
    f"````markdown\n```\n{CALL}\n```\n{CALL}\n````",
    f"1. Write\n   ```\n{CALL}\n   ```",
    f"Write: ```\n{CALL}\n```",
    f"```\n{OPEN}rm -r build\n```\nand so on.",
    f"~~~\n{OPEN}rm -r build\n~~~\nand so on.",
    f"Write `{JSON_CALL}`",
    f"Write ``{JSON_CALL}`` there.",
    f"> {JSON_CALL}\n\nis the form.",
    f"It is\n\n    {JSON_CALL}\n\nand no more.",
]


@pytest.mark.parametrize("text", EXAMPLES)
def test_an_example_stays_text_and_a_call_after_it_is_real(text):
    assert parse(text) == Output("", text, [])
    assert parse(f"{text}\n\n{CALL}\nDone.") == Output("", f"{text}\nDone.", REAL)
    assert parse(f"{CALL}\n{text}\n\n{CALL}").calls == REAL * 2
    assert parse(f"{text}\n</think>\n\nYes", thinking=True) == Output(text, "Yes", [])


@pytest.mark.parametrize("before", ["```python\nx = 1", "A stray ` here.", "Use ~~~ or `a`."])
def test_a_call_that_ends_the_output_is_real_though_a_quote_was_left_open(before):
    assert parse(f"{before}\n{CALL}\n{CALL}") == Output("", before, REAL * 2)
    assert parse(f"{before} {JSON_CALL}").calls == REAL


def test_a_fence_inside_a_value_opens_nothing():
    fenced = CALL.replace("\nx\n", "\n```\n")
    assert len(parse(f"{fenced}\nAnd:\n{CALL}\nDone.").calls) == 2


@pytest.mark.parametrize(
    "reasoning",
    [
        "It ends at `</think>`, I recall.",
        "The tags are `<think>...</think>` here.",
        "Like so:\n```\n</think>\n```",
        "Like so:\n```\n<think>\n\n</think>\n\nanswer\n```",
        "```python\ntext.split('</think>')\n```",
        "A fence left open:\n```python\nx = 1",
        "A stray ` here.",
    ],
)
def test_only_the_models_own_tag_ends_the_reasoning(reasoning):
    assert parse(f"{reasoning}\n</think>\n\nYes", thinking=True) == Output(reasoning, "Yes", [])


def test_a_stray_backtick_does_not_hide_the_tag_on_its_line():
    assert parse("A ` here.</think>\n\nYes", thinking=True) == Output("A ` here.", "Yes", [])


def test_a_strict_tool_does_not_turn_an_example_into_a_call():
    text = f"Like this:\n\n```\n{CALL}\n```\n\nI have not run it."
    with closing(Model()) as model:
        answer = model(text, tools=[tool("f", {"a": STRING}, strict=True)], thinking=False)
        assert (answer.content, answer.calls) == (text, [])
        quoted = "```\n<think>\n"
        answer = model(quoted + "." * 8 + "Yes", reasoning_budget=6)
        assert answer.content.endswith("Yes")
