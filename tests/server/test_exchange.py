"""What happens around an answer: bad input, slow models, failures and hang-ups."""

import json
import time

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pintpot.server.fields import GenerationFields
from pintpot.server.wire import MAX_BODY_BYTES

CHAT = "/v1/chat/completions"
HI = {"messages": [{"role": "user", "content": "Hi"}], "prompt": "Hi"}


def message(**fields):
    return {"messages": [{"role": "assistant", "content": ""} | fields]}


@pytest.mark.parametrize(
    ("path", "change", "named"),
    [
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": ["Hi"]}, "messages[0]"),
        (CHAT, message(role="wizard"), "role"),
        (CHAT, message(content=7), "content"),
        (CHAT, message(content=[{"type": "image_url", "image_url": {}}]), "only text"),
        (CHAT, message(tool_calls=[{"function": {"name": "f", "arguments": "{"}}]), "arguments"),
        (CHAT, {"tools": [{"type": "function", "function": {}}]}, "tools[0]"),
        (CHAT, {"tools": [{"name": "f", "x": json.loads("[" * 200 + "]" * 200)}]}, "nested"),
        (CHAT, {"tool_choice": "often"}, "tool_choice"),
        (CHAT, {"n": 0}, "'n'"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"temperature": float("nan")}, "temperature"),
        (CHAT, {"max_tokens": "many"}, "max_tokens"),
        (CHAT, {"stop": ["x"] * 65}, "stop"),
        (CHAT, {"logit_bias": {"99999": 1}}, "99999"),
        (CHAT, {"logit_bias": {"5": True}}, "not true"),
        (CHAT, {"logit_bias": {"5": "much"}}, "a number or false"),
        (CHAT, {"stop": [1]}, "list of strings"),
        ("/completion", {"prompt": [1.5]}, "list of token ids"),
        ("/v1/completions", {"prompt": ["a", "b"], "n": 33}, "66 choices"),
        ("/v1/completions", {"echo": True}, "echo"),
        ("/completion", {"prompt": ""}, "empty"),
        ("/completion", {"prompt": [-1]}, "-1"),
        ("/completion", {"prompt": [10**30]}, "out of range"),
        ("/detokenize", {"tokens": [99999]}, "99999"),
    ],
)
def test_bad_fields_are_named(http, path, change, named):
    response = http.post(path, content=json.dumps(HI | change))
    assert response.status_code == 400
    assert response.json()["error"]["type"] == "invalid_request_error"
    assert named in response.json()["error"]["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 100_000], ids=len)
def test_bad_bodies(http, body):
    response = http.post(CHAT, content=body)
    assert (response.status_code, "JSON" in response.json()["error"]["message"]) == (400, True)


def test_other_errors_have_the_same_shape(http):
    large = http.post(CHAT, content=b" " * (MAX_BODY_BYTES + 1))
    for response, status in ((http.get("/nowhere"), 404), (http.get(CHAT), 405), (large, 413)):
        assert (response.status_code, bool(response.json()["error"]["message"])) == (status, True)


def test_so_has_a_fault_of_our_own(scripted, monkeypatch):
    monkeypatch.setattr(GenerationFields, "jobs", lambda *_: 1 / 0)
    response = httpx.post(scripted[0] + CHAT, json=HI, trust_env=False)
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")


_LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "1", "\ud800"])
)
_KEYS = st.sampled_from(["role", "content", "type", "text", "function", "name", "1"])
_VALUES = st.recursive(_LEAVES, lambda v: st.lists(v, max_size=3) | st.dictionaries(_KEYS, v))
_FIELDS = [*GenerationFields.model_fields, *HI, "tools", "logprobs", "n_probs", "stream_options"]


@settings(max_examples=300)
@given(
    st.sampled_from([CHAT, "/v1/completions", "/completion"]),
    st.dictionaries(st.sampled_from(_FIELDS), _VALUES, min_size=1, max_size=2),
)
def test_no_field_gives_a_500(http, path, change):
    assert http.post(path, content=json.dumps(HI | {"max_tokens": 2} | change)).status_code < 500


def test_curl_d_with_half_a_surrogate_pair(http, model):
    form = {"content-type": "application/x-www-form-urlencoded"}
    for path in (CHAT, "/completion", "/tokenize"):
        body = message(content="\ud83d") | {"prompt": "\ud83d", "content": "\ud83d"}
        assert http.post(path, content=json.dumps(body), headers=form).status_code == 200


def test_a_slow_prompt_gets_keep_alives(http, model):
    model.say("", step_seconds=0.6)
    text = http.post(CHAT, json=HI | {"stream": True}).text
    assert text.index(": keep-alive") < text.index('"finish_reason":"stop"')
    assert text.endswith("data: [DONE]\n\n")


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_cancels(http, model, stream):
    model.say("x" * 1500, step_seconds=0.01)
    if stream:
        with http.stream("POST", "/completion", json=HI | {"stream": True}) as response:
            next(response.iter_lines())
    else:
        with pytest.raises(httpx.ReadTimeout):
            http.post("/completion", json=HI, timeout=0.5)
    before = 0
    while model.steps != before:
        before = model.steps
        time.sleep(0.3)
    assert 0 < model.steps < 1000


def test_a_failed_step_is_reported_and_survived(http, model):
    model.say("", error=MemoryError("no room"))
    response = http.post(CHAT, json=HI)
    assert (response.status_code, "no room" in response.json()["error"]["message"]) == (500, True)
    assert "no room" in http.post(CHAT, json=HI | {"stream": True}).text
    model.say("fine")
    assert http.post("/completion", json=HI).json()["content"] == "fine"
