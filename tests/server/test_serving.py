"""What happens around an answer: bad input, slow models, failures and hang-ups."""

import json
import socket

import httpx
import pytest

from pintpot.chat.output.reader import OutputReader
from pintpot.core.lru_cache import LruCache
from pintpot.server.dialects.common.fields import GenerationFields
from pintpot.server.http.json_io import MAX_BODY_BYTES, MAX_NESTING
from tests.server.samples import CHAT, HI, MESSAGES, RESPONSES, ROUTES, wait_until


def message(**fields):
    return {"messages": [{"role": "assistant", "content": ""} | fields]}


@pytest.mark.parametrize(
    ("path", "change", "named"),
    [
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": ["Hi"]}, "messages[0]"),
        (CHAT, message(role="wizard"), "role"),
        (CHAT, message(role="user", content=7), "content"),
        (CHAT, message(role="user", content=[{"type": "image_url", "image_url": {}}]), "only text"),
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
        ("/v1/completions", {"suffix": "x"}, "suffix"),
        ("/completion", {"prompt": ""}, "empty"),
        ("/completion", {"prompt": [-1]}, "-1"),
        ("/completion", {"prompt": [10**30]}, "out of range"),
        ("/completion", {"grammar": "root ::= x"}, "grammar"),
        (CHAT, {"tool_choice": "required"}, "tool"),
        (MESSAGES, {"messages": []}, "messages"),
        (MESSAGES, message(content=7), "messages[0].content"),
        (MESSAGES, message(role="user", content=[{"type": "image"}]), "only text"),
        (MESSAGES, {"tools": [{"input_schema": {}}]}, "tools[0]"),
        (
            MESSAGES,
            {"tools": [{"name": "f"}], "tool_choice": {"type": "tool", "name": "gone"}},
            "gone",
        ),
        (MESSAGES, {"stop_sequences": 5}, "stop_sequences"),
        (MESSAGES, {"n": 2}, "'n'"),
        (f"{MESSAGES}/count_tokens", {"system": 5}, "system"),
        (RESPONSES, {"input": None}, "input"),
        (RESPONSES, {"input": [{}]}, "needs 'role'"),
        (RESPONSES, {"input": [{"type": "spell"}]}, "input[0].type"),
        (
            RESPONSES,
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "only text",
        ),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "x"}]}, "whole conversation"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "whole conversation"),
        (RESPONSES, {"prompt": {"id": "pmpt_1"}}, "'instructions'"),
        (CHAT, {"functions": [{"name": "now"}]}, "'tools'"),
        (RESPONSES, {"tools": [{"type": "function"}]}, "tools[0]"),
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


def test_the_limit_on_nesting_is_exact(http):
    for depth, status in ((MAX_NESTING, 200), (MAX_NESTING + 1, 400)):
        unknown = json.loads("[" * (depth - 1) + "]" * (depth - 1))
        assert http.post(CHAT, json=HI | {"unknown": unknown}).status_code == status


def test_other_errors_have_the_same_shape(http):
    large = http.post(CHAT, content=b" " * (MAX_BODY_BYTES + 1))
    for response, status in ((http.get("/nowhere"), 404), (http.get(CHAT), 405), (large, 413)):
        assert (response.status_code, bool(response.json()["error"]["message"])) == (status, True)


def test_so_has_a_fault_of_our_own(scripted, monkeypatch):
    monkeypatch.setattr(GenerationFields, "jobs", lambda *_: 1 / 0)
    response = httpx.post(scripted[0] + CHAT, json=HI, trust_env=False)
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")


@pytest.mark.parametrize("method", ["feed", "finish"])
@pytest.mark.parametrize("stop", [[], ["zzz"]])  # which is read on the engine's thread
@pytest.mark.parametrize("stream", [False, True])
def test_a_fault_in_reading_reaches_the_client(scripted, model, monkeypatch, method, stop, stream):
    model.say("Hello")
    monkeypatch.setattr(OutputReader, method, lambda *_, **__: 1 / 0)
    body = {"prompt": "Hi", "stop": stop, "stream": stream}
    response = httpx.post(f"{scripted[0]}/v1/completions", json=body, trust_env=False, timeout=30)
    assert "pintpot failed with ZeroDivisionError" in response.text


def test_curl_d_with_half_a_surrogate_pair(http, model):
    form = {"content-type": "application/x-www-form-urlencoded"}
    for path in (*ROUTES, "/tokenize"):
        body = message(content="\ud83d") | {
            "prompt": "\ud83d",
            "content": "\ud83d",
            "input": "\ud83d",
        }
        assert http.post(path, content=json.dumps(body), headers=form).status_code == 200


def test_a_slow_prompt_gets_keep_alives(http, model):
    model.say("", step_seconds=0.6)
    text = http.post(CHAT, json=HI | {"stream": True}).text
    assert text.index(": keep-alive") < text.index('"finish_reason":"stop"')
    assert text.endswith("data: [DONE]\n\n")


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_cancels_every_choice(http, model, stream):
    model.say("x" * 1500, step_seconds=0.01)
    body = json.dumps(HI | {"n": 2, "stream": stream})
    with socket.create_connection(("127.0.0.1", http.base_url.port)) as connection:
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        wait_until(lambda: model.steps > 5)
    wait_until(lambda: not any(http.get("/props").json()["requests"].values()))
    assert model.steps < 1000


def test_a_failed_step_is_reported_and_survived(http, model):
    model.say("", error=MemoryError("no room"))
    response = http.post(CHAT, json=HI)
    assert (response.status_code, "no room" in response.json()["error"]["message"]) == (500, True)
    assert "no room" in http.post(CHAT, json=HI | {"stream": True}).text
    model.say("fine")
    assert http.post("/completion", json=HI).json()["content"] == "fine"


@pytest.mark.parametrize("path", ROUTES)
def test_a_prompt_far_over_the_context_is_not_tokenized_whole(http, model, monkeypatch, path):
    read, text = [], "Some words. " * 100_000
    monkeypatch.setattr(LruCache, "get", lambda _, part: read.append(part))
    body = {"messages": [{"role": "user", "content": text}], "input": text, "prompt": text}
    assert http.post(path, json=body).status_code == 400
    assert 0 < len("".join(read)) < len(text) / 20


def test_a_grammar_that_allows_only_banned_tokens_is_a_400(http, model):
    """A request that proves impossible only while it runs is still the client's fault."""
    body = {"prompt": "Say", "grammar": 'root ::= "a"', "logit_bias": [["a", False]]}
    response = http.post("/completion", json=body)
    assert response.status_code == 400
    assert "logit_bias" in response.json()["error"]["message"]
