"""/props, /metrics and the queue's limit."""

import threading
from contextlib import ExitStack

import pytest
from prometheus_client.parser import text_string_to_metric_families

from pintpot.runtime import Runtime
from tests.server.samples import CHAT, HI, ROUTES, own_server, wait_until


def metrics(http):
    families = text_string_to_metric_families(http.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_props_and_metrics_count_the_work():
    with own_server() as (http, model):
        model.say("abc")
        for _ in range(2):
            http.post("/completion", json={"prompt": "x" * 100})
        http.get("/made/up")
        wait_until(lambda: http.get("/props").json()["totals"]["requests"] == 2)
        model.kernel_launches = 12
        props, found = http.get("/props").json(), metrics(http)
    assert (props["device"], props["kernel_launches"]) == ("cpu", 12)
    assert (props["totals"]["cached_tokens"], props["cache"]["active_pages"]) == (99, 0)
    assert props["cache"]["device"]["pages"] == found["pintpot_cache_pages", "device"] > 0
    assert (
        found.items()
        > {
            ("llamacpp:prompt_tokens_total",): 101,
            ("pintpot_cached_tokens_total",): 99,
            ("llamacpp:tokens_predicted_total",): 8,
            ("llamacpp:requests_processing",): 0,
            ("pintpot_http_responses_total", "/completion", "200"): 2,
            ("pintpot_http_responses_total", "other", "404"): 1,
        }.items()
    )


@pytest.mark.parametrize(
    ("settings", "chat", "tools"),
    [({}, (0.9, 1.5), (0.6, 0)), ({"reasoning": "off"}, (0.7, 1.5), (0.7, 0))],
)
def test_props_has_the_sampling_that_each_dialect_uses(monkeypatch, settings, chat, tools):
    used, submit = [], Runtime.submit
    monkeypatch.setattr(
        Runtime,
        "submit",
        lambda *given: (used.append(given[1].request.sampling), submit(*given))[1],
    )
    function = {"name": "f", "parameters": {"type": "object"}}
    offers = {
        CHAT: {"type": "function", "function": function},
        "/v1/responses": {"type": "function", **function},
        "/v1/messages": {"name": "f", "input_schema": {"type": "object"}},
    }
    with own_server(settings) as (http, _):
        props = http.get("/props").json()
        for path, tool in offers.items():
            for more in ({}, {"tools": [tool]}):
                http.post(path, json=HI | more).raise_for_status()
    shown = props["default_generation_settings"]["params"], props["default_params"]["tools"]
    assert [(each["temperature"], each["presence_penalty"]) for each in shown] == [chat, tools]
    assert [(each.temperature, each.presence_penalty) for each in used] == [chat, tools] * 3


@pytest.fixture
def stalled():
    """A server for one running and two waiting requests, whose model waits for the event."""
    go = threading.Event()
    with own_server({"parallel": 1, "max_queue": 2}) as (http, model):
        model.respond(lambda prompt: "</think>ok" * go.wait(60))
        try:
            yield http, go
        finally:
            go.set()


def occupy(stack, http, count):
    body = HI | {"stream": True}
    return [stack.enter_context(http.stream("POST", CHAT, json=body)) for _ in range(count)]


def test_a_full_queue_answers_429_and_recovers(stalled):
    http, go = stalled
    with ExitStack() as stack:
        streams = occupy(stack, http, 3)
        for path in ROUTES:
            for stream in (False, True):
                response = http.post(path, json=HI | {"stream": stream})
                assert (response.status_code, response.headers["retry-after"]) == (429, "2")
                assert response.json()["error"]["type"] == "rate_limit_error"
        assert sum(http.get("/props").json()["requests"].values()) == 3
        go.set()
        assert all(stream.read().endswith(b"[DONE]\n\n") for stream in streams)
    assert http.post(CHAT, json=HI).status_code == 200


def test_choices_that_do_not_all_fit_leave_nothing_behind(stalled):
    http, go = stalled
    assert http.post(CHAT, json=HI | {"n": 4}).status_code == 400  # it could never fit
    with ExitStack() as stack:
        (stream,) = occupy(stack, http, 1)
        assert http.post(CHAT, json=HI | {"n": 3}).status_code == 429
        go.set()
        stream.read()
    wait_until(lambda: http.get("/props").json()["totals"]["requests"] == 3)
    assert http.get("/props").json()["totals"]["generated_tokens"] == len("ok") + 2


def test_the_servers_token_limit_is_a_cap():
    with own_server(max_tokens=2) as (http, model):
        model.say("abcdef")
        for limit, text in (({}, "ab"), ({"n_predict": 4}, "ab"), ({"n_predict": 1}, "a")):
            assert http.post("/completion", json=HI | limit).json()["content"] == text
