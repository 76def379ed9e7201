"""Requests that nobody would write: none may get a 500."""

import json

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error

from pintpot.runtime.catalog import OneModel
from pintpot.runtime.switcher import Switcher
from pintpot.server.dialects.anthropic.request import MessagesBody
from pintpot.server.dialects.llama import CompletionBody
from pintpot.server.dialects.ollama.request import ChatBody as OllamaBody
from pintpot.server.dialects.openai import ChatBody, TextCompletionBody
from pintpot.server.dialects.responses import ResponsesBody
from tests.server.samples import CHAT, MESSAGES, RESPONSES, SCHEMA, TURN, USER, events
from tests.support.scripted import scripted_runtime, serving


@pytest.fixture
def terse_server():
    """Or `ignore_eos` would fill the context. A request may unload its model."""

    def load(entry=None):
        runtime, model = scripted_runtime()
        model.say("Hm</think>Yes")
        return runtime

    with serving(Switcher(OneModel(first := load(), load), first), 0.1, max_tokens=12) as url:
        yield url


@pytest.mark.parametrize("examples", [4, pytest.param(100, marks=pytest.mark.full)])
def test_schemathesis_finds_no_500(terse_server, examples):
    schema = schemathesis.openapi.from_url(f"{terse_server}/openapi.json", timeout=120)
    served = set()

    def check(case):
        response = case.call_and_validate(checks=[not_a_server_error], timeout=120)
        if response.status_code == 200:
            served.add(case.path)

    budget = settings(max_examples=examples, suppress_health_check=list(HealthCheck))
    for operation in schema.get_all_operations():
        if operation.ok().path in ("/api/pull", "/api/delete"):  # they reach the hub and the disk
            continue
        for mode in schemathesis.GenerationMode:
            if mode.is_positive or operation.ok().body:
                budget(given(operation.ok().as_strategy(generation_mode=mode))(check))()
    assert {"/props", "/metrics", "/tokenize", RESPONSES} <= served


# Random bodies rarely get past the first check. These are good ones, to be spoiled in one place.
_FUNCTION = {"name": "read", "description": "", "parameters": SCHEMA, "strict": True}
_FORMAT = {"type": "json_schema", "schema": SCHEMA}
_TEXT = [{"type": "text", "text": "Hi"}]
_GOOD = {
    CHAT: {
        "messages": [
            {"role": "user", "content": _TEXT},
            {
                "role": "assistant",
                "reasoning": "Hm",
                "tool_calls": [{"id": "1", "function": {"name": "read", "arguments": "{}"}}],
            },
            {"role": "tool", "tool_call_id": "1", "content": "x"},
        ],
        "tools": [{"type": "function", "function": _FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "read"}},
        "chat_template_kwargs": {"enable_thinking": True},
    },
    MESSAGES: {
        "system": _TEXT,
        "messages": [
            *USER,
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm"},
                    {"type": "tool_use", "id": "1", "name": "read", "input": {"path": "a"}},
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": _TEXT}],
            },
        ],
        "tools": [{"name": "read", "input_schema": SCHEMA}],
        "thinking": {"type": "enabled", "budget_tokens": 3},
    },
    RESPONSES: {
        "input": [
            *USER,
            {"type": "reasoning", "summary": _TEXT},
            {"type": "function_call", "call_id": "1", "name": "read", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "x"},
        ],
        "tools": [
            {"type": "custom", "name": "read", "format": {"definition": "x"}},
            {"type": "namespace", "name": "n", "tools": [_FUNCTION]},
        ],
        "reasoning": {"summary": "auto"},
    },
    "/v1/completions": {"prompt": ["a", "b"], "logprobs": 1, "response_format": _FORMAT},
    "/completion": {"prompt": [1, "a"], "logit_bias": [[1, 1]], "stop": ["x"]},
    "/api/chat": {
        "messages": [
            {"role": "user", "content": "Hi", "images": []},
            {"role": "assistant", "tool_calls": [{"function": {"name": "read", "arguments": {}}}]},
            {"role": "tool", "tool_name": "read", "content": "x"},
        ],
        "tools": [{"type": "function", "function": _FUNCTION}],
        "options": {"temperature": 1, "num_predict": 9, "stop": ["x"]},
        "think": "low",
    },
}
_SHAPES = (ChatBody, MessagesBody, ResponsesBody, TextCompletionBody, CompletionBody, OllamaBody)
_LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "1", "\ud800"])
)
_KEYS = st.sampled_from(["role", "content", "type", "text", "function", "name", "$ref", "1"])
_VALUES = st.recursive(_LEAVES, lambda v: st.lists(v, max_size=3) | st.dictionaries(_KEYS, v))


def _places(value):
    """Each container in the value, with each of its keys."""
    keys = (
        range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
    )
    for key in keys:
        yield value, key
        yield from _places(value[key])


@pytest.mark.parametrize("examples", [50, pytest.param(600, marks=pytest.mark.full)])
@pytest.mark.parametrize(("path", "shape"), list(zip(_GOOD, _SHAPES, strict=True)))
def test_no_spoiled_request_gets_a_500(http, model, path, shape, examples):
    model.say(TURN)
    good = json.dumps(_GOOD[path] | {"max_tokens": 16})
    assert http.post(path, content=good).status_code == 200
    names = [field.alias or name for name, field in shape.model_fields.items()]

    @settings(max_examples=examples)
    @given(st.data(), _VALUES, st.booleans())
    def check(data, value, stream):
        body = json.loads(good) | {"stream": stream}
        places = [*_places(body), *((body, name) for name in names)]
        container, key = places[data.draw(st.integers(0, len(places) - 1))]
        container[key] = value
        response = http.post(path, content=json.dumps(body))
        assert response.status_code < 500, body
        if "event-stream" in response.headers["content-type"]:
            assert "server_error" not in response.text and "api_error" not in response.text, body
            assert events(response)

    check()
