"""One step gives several tokens. Answers stay the same, and the figures say what was drafted."""

import logging
from contextlib import closing, contextmanager

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.scripted import call_text, scripted_runtime, serving

CHAT = "/v1/chat/completions"
TEXT = "The quick brown fox jumps over the lazy dog, and then it runs far away."
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
TOOL = {"type": "function", "function": {"name": "note", "parameters": SCHEMA, "strict": True}}
CALL = call_text("note", text=TEXT)


@contextmanager
def server(spec_type):
    runtime, model = scripted_runtime(settings={"spec_type": spec_type}, temperature=0)
    with (
        closing(runtime),
        serving(runtime, keep_alive_seconds=5) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=30) as http,
    ):
        yield http, model


@pytest.fixture(scope="module")
def servers():
    with server("none") as plain, server("ngram") as drafting:
        yield plain, drafting


def ask(http, model, said, **options):
    """The prompt holds the answer, so look-up drafts it."""
    model.say(said, step_seconds=0.002)
    body = {"messages": [{"role": "system", "content": said}], "max_tokens": 300}
    answer = http.post(CHAT, json=body | options).raise_for_status().json()
    (choice,) = answer["choices"]
    for call in choice["message"].get("tool_calls", ()):
        del call["id"]
    return choice, answer["usage"]["completion_tokens"], answer["timings"]


@pytest.mark.parametrize(
    ("said", "options"),
    [
        *((f"{TEXT}</think>", {"stop": TEXT[at : at + 4]}) for at in (40, 41, 42)),
        (f"{TEXT}</think>", {"reasoning_budget": 41, "max_tokens": 60}),
        (f"{TEXT}</think>", {"max_tokens": 41}),
        (f"Hm</think>\n\n{CALL}\n{CALL}", {"tools": [TOOL]}),
        (f"Hm</think>\n\n{CALL}\n{CALL}", {"tools": [TOOL], "parallel_tool_calls": False}),
        (TEXT, {"enable_thinking": False, "grammar": 'root ::= [A-Za-z ]{1,40} "!"'}),
    ],
    ids=["stop", "stop+1", "stop+2", "budget", "limit", "calls", "one call", "grammar"],
)
def test_drafts_change_no_answer(servers, said, options):
    (*plain, without), (*drafted, timings) = (ask(*each, said, **options) for each in servers)
    assert drafted == plain
    assert 0 < timings["draft_n_accepted"] <= timings["draft_n"]
    assert "draft_n" not in without


def test_acceptance_is_in_the_metrics_and_the_log(caplog):
    caplog.set_level(logging.INFO, "pintpot")
    with server("ngram") as (http, model):
        *_, timings = ask(http, model, TEXT, stop="far")
        families = text_string_to_metric_families(http.get("/metrics").text)
    counts = {s.name: s.value for f in families for s in f.samples if "ngram" in s.labels.values()}
    drafted, accepted = timings["draft_n"], timings["draft_n_accepted"]
    assert counts["pintpot_draft_tokens_total"] == drafted
    assert counts["pintpot_draft_accepted_tokens_total"] == accepted
    assert 0 < counts["pintpot_draft_steps_total"] < accepted
    assert f"{accepted} of {drafted} ngram drafts accepted" in caplog.text
