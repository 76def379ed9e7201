"""What Qwen3.8's template does differently."""

import pytest

from pintpot.chat import ChatTemplate, Conversation
from tests.chat.grammar.test_grammars import BYTES

HI = {"role": "user", "content": "Hi"}


@pytest.fixture(scope="module")
def render(shared_dir):
    template = ChatTemplate((shared_dir / "data/templates/qwen3.8.jinja").read_text("utf-8"), BYTES)
    return lambda *messages, **kwargs: template.render(Conversation(messages, (), kwargs))


@pytest.mark.parametrize(
    ("asked", "level"),
    [("high", "xhigh"), ("max", "xhigh"), ("minimal", "low"), ("odd", "xhigh"), (3, "xhigh")],
)
def test_no_effort_raises(render, asked, level):
    assert f"effort is set to {level}." in render(HI, reasoning_effort=asked)


def test_reasoning_is_kept_or_dropped_wherever_the_client_put_it(render):
    apart = {"role": "assistant", "content": "Yes", "reasoning_content": "Hm"}
    inline = {"role": "assistant", "content": "<think>\nHm\n</think>\n\nYes"}
    for kept in (True, False):
        text = render(HI, apart, HI, preserve_thinking=kept)
        assert ("Hm" in text) == kept
        assert render(HI, inline, HI, preserve_thinking=kept) == text
