"""Whole requests, against a scripted model that does not always do as it should."""

import json
import random
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest

from pintpot import LLM
from pintpot.chat import Conversation, ToolCall
from pintpot.chat.guided.loop_detector import LoopDetector
from pintpot.errors import RequestError, SettingsError
from pintpot.runtime import Answer, TextRequest
from tests.support.paths import ROOT
from tests.support.scripted import call_text, scripted_runtime
from tests.support.tools import INTEGER, STRING, tool

HI = [{"role": "user", "content": "Hi"}]
READ = tool("read", {"path": STRING})
PICK = tool("pick", {"n": {"const": 7}}, strict=True)
CALL = call_text("read", path="a")


class Model:
    def __init__(self, **settings):
        self.runtime, self.backend = scripted_runtime(settings=settings, temperature=0)

    def close(self):
        self.runtime.close()

    def __call__(self, script, request=None, messages=HI, **conversation):
        self.backend.say(script)
        asked = TextRequest(Conversation(messages, **conversation), **(request or {}))
        *pieces, self.done = self.runtime.stream(asked)
        return Answer.of(pieces, self.done)

    @property
    def prompt(self):
        return self.backend.prompts[-1]


@pytest.fixture(scope="module")
def model():
    with closing(Model()) as model:
        yield model


@pytest.fixture
def model_with():
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(closing(Model(**settings)))


def test_parallel_calls(model):
    answer = model(f"Plan.\n</think>\n\nNow.\n\n{CALL}\n{CALL}", tools=[READ])
    assert (answer.reasoning, answer.content, answer.finish_reason) == (
        "Plan.",
        "Now.",
        "tool_calls",
    )
    assert answer.calls == [ToolCall("read", {"path": "a"})] * 2
    assert len({call.id for call in answer.calls}) == model.done.calls == 2
    assert model.done.reasoning_tokens == len("Plan.\n") + 1


@pytest.mark.parametrize("start", ["</think>", ""])
def test_one_call_at_most(model, start):
    answer = model(f"{start}{CALL}\n{CALL}", tools=[READ], parallel_tool_calls=False)
    assert (len(answer.calls), answer.content, answer.finish_reason) == (1, "", "tool_calls")


@pytest.mark.parametrize(
    ("limit", "reason"),
    [({"max_tokens": CALL.index("</f")}, "length"), ({"stop": ["</f"]}, "stop")],
)
def test_a_call_that_is_cut_short_is_not_returned(model, limit, reason):
    answer = model(CALL, limit, tools=[READ], thinking=False)
    assert (answer.calls, answer.finish_reason) == ([], reason)


def test_a_required_call_comes_from_a_model_that_wants_to_stop(model):
    answer = model("No need.", tools=[READ, PICK], tool_choice="required", allowed_tools=["pick"])
    assert (answer.reasoning, answer.calls) == ("No need.", [ToolCall("pick", {"n": 7})])


@pytest.mark.parametrize("start", ["</think>\n\n", ""], ids=["in the answer", "in the reasoning"])
def test_a_strict_call_is_put_right(model, start):
    answer = model(start + call_text("pick", n=8), tools=[READ, PICK], allowed_tools=["pick"])
    assert answer.calls == [ToolCall("pick", {"n": 7})]


def test_a_strict_tool_leaves_text_and_other_tools_alone(model):
    answer = model(f"A.</think>\n\nB.\n\n{CALL}", tools=[READ, PICK])
    assert (answer.content, answer.calls) == ("B.", [ToolCall("read", {"path": "a"})])


def test_tool_choice_none_keeps_the_prompt_and_forbids_calls(model):
    model("", tools=[READ], thinking=False)
    usual = model.prompt
    answer = model(CALL, tools=[READ], tool_choice="none", thinking=False)
    assert (model.prompt, answer.calls) == (usual, [])
    assert "<tool_call>" not in answer.content
    assert "<function=" not in answer.content


def test_a_format_holds_the_answer_and_not_the_reasoning(model):
    answer = model("Free {.</think>\n\n[1, 2] and more", {"json_schema": {"items": INTEGER}})
    assert (answer.reasoning, answer.content, answer.finish_reason) == ("Free {.", "[1, 2]", "stop")


def test_a_format_goes_on_from_a_prefill(model):
    messages = [*HI, {"role": "assistant", "content": '{"a":'}]
    answer = model(" 1} and more", {"json_schema": {"type": "object"}}, messages, prefill=True)
    assert answer.content == " 1}"


@pytest.mark.parametrize(
    ("request_", "conversation", "message"),
    [
        ({"json_schema": {}, "grammar": "start: /a/"}, {}, "not both"),
        ({"json_schema": []}, {}, "must be an object"),
        ({"json_schema": json.loads('{"items":' * 101 + "{}" + "}" * 101)}, {}, "100 levels"),
        ({"grammar": "start: /a/"}, {"tools": [READ], "tool_choice": "required"}, "Drop one"),
        ({}, {"tools": [READ], "allowed_tools": ["write"]}, "'write'"),
    ],
)
def test_what_cannot_be_done_is_refused(model, request_, conversation, message):
    with pytest.raises(RequestError, match=message):
        model("", request_, **conversation)


def test_a_budget_ends_the_reasoning(model):
    answer = model("12345" + "...." + "Answer", reasoning_budget=5)  # four tokens are forced
    assert (answer.reasoning, answer.content) == ("12345", "Answer")
    assert model("123</think>Answer", reasoning_budget=5).content == "Answer"


def test_an_answer_follows_even_if_the_model_would_stop(model):
    assert model("12345", reasoning_budget=5).content.strip()


def test_a_loop_ends_in_an_answer(model):
    answer = model("Let me check again. " * 200, {"max_tokens": 600})
    assert len(answer.reasoning) < 400
    assert "check again" in answer.content


def test_a_loop_need_not_repeat_in_order():
    draw, detector = random.Random(0), LoopDetector()
    sentences = [[draw.randrange(9999) for _ in range(25)] for _ in range(4)]
    tokens = [token for _ in range(160) for token in draw.choice(sentences)]
    assert any(map(detector.looping, tokens))


def test_real_text_written_out_four_times_is_no_loop(qwen):
    tokens = qwen.encode((ROOT / "LICENSE").read_text())
    assert not any(map(LoopDetector().looping, tokens * 4))


@pytest.mark.parametrize(
    ("settings", "asked", "thinks"),
    [
        ({}, {}, True),
        ({}, {"reasoning_budget": 0}, False),
        ({"reasoning": "off"}, {}, False),
        ({"reasoning": "off"}, {"thinking": True}, True),
        ({"reasoning_budget": 0}, {}, False),
        ({"reasoning_budget": 0}, {"reasoning_budget": -1}, True),
        ({"chat_template_kwargs": {"enable_thinking": False}}, {}, False),
        ({"reasoning": "on"}, {"template_kwargs": {"enable_thinking": False}}, False),
    ],
)
def test_a_request_overrides_the_settings(model_with, settings, asked, thinks):
    model = model_with(**settings)
    assert model("Text", **asked).reasoning == ("Text" if thinks else "")
    assert model.prompt.endswith("<think>\n") == thinks


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, True),
        ({"preserve_thinking": False}, False),
        ({"chat_template_kwargs": {"preserve_thinking": False}}, False),
    ],
)
def test_earlier_reasoning_is_kept_by_default(model_with, settings, kept):
    model = model_with(**settings)
    messages = [*HI, {"role": "assistant", "content": "A", "reasoning": "Earlier"}, *HI]
    answer = model("", None, messages)
    assert ("Earlier" in model.prompt) == kept
    assert model.runtime.count_tokens(Conversation(messages)) == answer.prompt_tokens


@pytest.mark.parametrize(("name", "reasoning"), [("none", ""), ("deepseek-legacy", "A")])
@pytest.mark.parametrize("content", ["B", ""])
def test_reasoning_can_stay_in_the_content(model_with, name, reasoning, content):
    answer = model_with(reasoning_format=name)(f"A\n</think>\n\n{content}")
    assert (answer.reasoning, answer.content) == (reasoning, f"<think>\nA\n</think>\n\n{content}")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_from_a_file(model_with, tmp_path, encoding):
    path = tmp_path / "own.jinja"
    path.write_bytes("{{ word }}\r\n{{ messages[0].content }}é\r\n".encode(encoding))
    model = model_with(chat_template_file=str(path), chat_template_kwargs={"word": "Q"})
    model("")
    assert model.prompt == "Q\nHié"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "cannot be read"),
        (b"", "never uses"),
        (b"\xc0", "not text"),
        (b"{{ messages", "Jinja"),
    ],
)
def test_a_bad_template_file_is_named_before_the_model_is_sought(tmp_path, data, message):
    path = tmp_path / "own.jinja"
    if data is not None:
        path.write_bytes(data)
    with pytest.raises(SettingsError, match=f"own.jinja.*{message}"):
        LLM("missing.gguf", chat_template_file=str(path))


def test_bad_template_variables_are_named_too():
    with pytest.raises(SettingsError, match="enable_thinking must be true or false"):
        LLM("missing.gguf", chat_template_kwargs={"enable_thinking": "false"}, reasoning="off")
    with pytest.raises(SettingsError, match="must be an object"):
        LLM("missing.gguf", chat_template_kwargs='{"enable_thinking": false}')


def test_llguidance_is_not_loaded_until_a_grammar_is_needed(standin):
    program = (
        "import sys; sys.modules['llguidance'] = None; from pintpot import LLM\n"
        "LLM(sys.argv[1], ctx_size=4096, threads=1).chat('Hi', tools=[{'name': 'f'}], max_tokens=2)"
    )
    result = subprocess.run([sys.executable, "-c", program, standin()], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
