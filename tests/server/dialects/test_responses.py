"""OpenAI's Responses, through the official client."""

import json

import openai
import pytest
from openai.types import responses
from pydantic import TypeAdapter

from tests.server.samples import (
    ARGUMENTS,
    HI,
    NARROW_SCHEMA,
    ONLY_ANSWER,
    RESPONSES,
    SCHEMA,
    TURN,
    USER,
    events,
)
from tests.support.scripted import CONTEXT, call_text

ASK = {"model": "any", "input": "Hi"}
DIRECT = {"reasoning": {"effort": "none"}}
READ = {"type": "function", "name": "read", "parameters": SCHEMA, "strict": False}
PATCH = {"type": "custom", "name": "patch"}


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    def call(**fields):
        if request.param == "whole":
            reply = client.responses.create(**ASK | fields)
        else:
            with client.responses.stream(**ASK | fields) as stream:
                reply = list(stream)[-1].response
        return responses.Response.model_validate(reply.to_dict(warnings=False))

    return call


def stream(http, **fields):
    return events(http.post(RESPONSES, json=HI | {"stream": True} | fields))


def test_reasoning_text_and_usage(ask, client, model):
    model.say("Hmm.\n</think>\n\nCafé")
    ask(instructions="Be brief.")
    reply = ask(instructions="Be brief.")
    assert (reply.output[0].content[0].text, reply.output_text) == ("Hmm.", "Café")
    assert model.prompts[-1].startswith("<|im_start|>system\nBe brief.")
    usage = reply.usage
    count = client.responses.input_tokens.count(**ASK, instructions="Be brief.").input_tokens
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (count, count - 1)
    assert 4 <= usage.output_tokens_details.reasoning_tokens < usage.output_tokens
    assert (reply.status, usage.total_tokens) == ("completed", count + usage.output_tokens)


@pytest.mark.parametrize("summary", [None, "auto"])
def test_every_event_is_valid_and_the_deltas_add_up(http, model, summary):
    model.say(f"{TURN}\n{call_text('patch', input='x')}")
    raw = stream(http, tools=[READ, PATCH], reasoning={"summary": summary})
    parsed = TypeAdapter(list[responses.ResponseStreamEvent]).validate_python(raw)
    assert [event.sequence_number for event in parsed] == list(range(len(parsed)))
    output = parsed[-1].response.output
    assert [event.item for event in parsed if event.type.endswith("item.done")] == output
    said = [""] * len(output)
    for event in parsed:
        if event.type.endswith(".delta"):
            assert event.item_id == output[event.output_index].id
            said[event.output_index] += event.delta
    thought, message, first, second, patch = output
    texts = [thought.content[0].text, message.content[0].text, first.arguments, second.arguments]
    assert said == [*texts, patch.input]
    assert [part.text for part in thought.summary] == (["Hmm."] if summary else [])


def test_a_turn_with_calls_and_its_replay(ask, model):
    model.say(TURN)
    reply = ask(tools=[READ])
    calls = reply.output[2:]
    assert [json.loads(call.arguments) for call in calls] == ARGUMENTS
    outputs = ["one", [{"type": "input_image", "image_url": "data:"}]]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": output}
        for call, output in zip(calls, outputs, strict=True)
    ]
    history = [*USER, *reply.output, *reversed(results), {"role": "developer", "content": "Late."}]
    ask(tools=[READ], input=history, extra_body={"preserve_thinking": True})
    assert (
        f"assistant\n<think>\nHmm.\n</think>\n\n{reply.output_text}"
        + "".join(call_text("read", **each) for each in ARGUMENTS)
        + "<|im_end|>\n<|im_start|>tool\none<|im_end|>\n"
        "<|im_start|>tool\n[input_image left out: this model reads only text]<|im_end|>\n"
        "<|im_start|>user\nLate."
    ) in model.prompts[-1]


@pytest.mark.parametrize("namespace", ["mcp__files", "mcp__files__"])
def test_codexs_kinds_of_tool(ask, model, namespace):
    text = '*** Begin Patch\n+  "é" \\n\n*** End Patch'
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: hunk+"}
    tools = [
        {"type": "namespace", "name": namespace, "description": "", "tools": [READ]},
        PATCH | {"format": grammar},
        {"type": "web_search"},
    ]
    written = [call_text("mcp__files__read", path="a"), call_text("patch", input=text)]
    model.say("\n".join(written))
    read, patch = ask(tools=tools, **DIRECT).output
    assert (read.namespace, read.name, json.loads(read.arguments)) == (
        namespace,
        "read",
        {"path": "a"},
    )
    assert (patch.type, patch.input) == ("custom_tool_call", text)
    assert ("hunk+" in model.prompts[-1], '"web_search"' in model.prompts[-1]) == (True, False)
    assert "not available here: web_search." in model.prompts[-1]

    result = {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Done"}
    model.say("")
    ask(tools=tools, input=[*USER, read, patch, result])
    assert f"{''.join(written)}<|im_end|>\n<|im_start|>tool\nDone" in model.prompts[-1]


def test_half_a_call_is_never_done(http, model):
    model.say(call_text("read", path="x" * 200))
    found = stream(http, tools=[READ], max_output_tokens=100, **DIRECT)
    assert "response.output_item.done" not in [event["type"] for event in found]
    response = found[-1]["response"]
    assert (found[-1]["type"], response["output"][0]["status"]) == (
        "response.incomplete",
        "incomplete",
    )


def test_the_token_limit(ask, model):
    model.say("abcdef")
    reply = ask(max_output_tokens=3, **DIRECT)
    assert (reply.output_text, reply.incomplete_details.reason) == ("abc", "max_output_tokens")


def test_a_forced_call_and_a_format(ask, model):
    pick = READ | {"name": "pick", "parameters": NARROW_SCHEMA, "strict": True}
    (call,) = ask(
        tools=[READ, pick], tool_choice={"type": "function", "name": "pick"}, **DIRECT
    ).output
    assert (call.name, json.loads(call.arguments)) == ("pick", ONLY_ANSWER)
    form = {"type": "json_schema", "name": "x", "schema": NARROW_SCHEMA}
    assert json.loads(ask(text={"format": form}, **DIRECT).output_text) == ONLY_ANSWER


def test_logprobs_are_those_of_the_text(ask, model):
    model.say("Hmm.\n</think>\n\né b")
    entries = ask(top_logprobs=2).output[1].content[0].logprobs
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "é b"
    assert {len(entry.top_logprobs) for entry in entries} == {2}


@pytest.mark.parametrize("instructions", [None, "Be brief."])
def test_a_probe_with_empty_input(ask, model, instructions):
    model.say("Unasked")
    reply = ask(input=[], instructions=instructions)
    assert (reply.status, reply.output) == ("completed", [])


def test_context_overflow(client):
    long = ASK | {"input": "x" * CONTEXT}
    last = list(client.responses.create(**long, stream=True))[-1]
    assert (last.type, last.response.error.code) == ("response.failed", "context_length_exceeded")
    with pytest.raises(openai.BadRequestError) as caught:
        client.responses.create(**long)
    assert caught.value.code == "context_length_exceeded"


def test_a_failed_step_ends_the_stream(http, model):
    model.say("", error=MemoryError("no room"))
    error = stream(http)[-1]["response"]["error"]
    assert (error["code"], "no room" in error["message"]) == ("server_error", True)


def test_a_slow_prompt_gets_events_and_not_comments(http, model):
    model.say("", step_seconds=0.5)
    assert [event["type"] for event in stream(http)[1:3]] == ["response.in_progress"] * 2


def test_what_is_echoed_is_json(http, model):
    body = '{"input": "Hi", "metadata": {"a": NaN, "b": 1e999}}'
    assert http.post("/v1/responses", content=body).json()["metadata"] == {"a": None, "b": None}


def test_a_request_that_depends_on_a_builtin_tool_is_refused(ask, http):
    with pytest.raises(openai.BadRequestError, match="cannot run web_search"):
        ask(tools=[{"type": "web_search"}])
    chat = http.post("/v1/chat/completions", json={"messages": USER, "web_search_options": {}})
    assert (chat.status_code, "no web search" in chat.text) == (400, True)


def test_a_stream_that_fills_the_context_says_so(http, model):
    model.say("y" * 200)
    body = {"input": "x" * (CONTEXT - 100), "stream": True, **DIRECT}
    last = events(http.post(RESPONSES, json=body))[-1]["response"]
    assert (last["status"], last["error"]["code"]) == ("failed", "context_length_exceeded")
