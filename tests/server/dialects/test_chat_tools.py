"""Tool calls, formats and several choices on OpenAI's chat route, through the official client."""

import json

import pytest
from openai.types.chat import ChatCompletion

from tests.server.samples import (
    ARGUMENTS,
    CALLS,
    CHAT,
    HI,
    NARROW_SCHEMA,
    ONLY_ANSWER,
    SCHEMA,
    TURN,
    USER,
    events,
)
from tests.support.scripted import call_text

DIRECT = {"reasoning_effort": "none"}
READ = {"type": "function", "function": {"name": "read", "parameters": SCHEMA}}
PICK = {
    "type": "function",
    "function": {"name": "pick", "parameters": NARROW_SCHEMA, "strict": True},
}
NAMED = {"type": "function", "function": {"name": "pick"}}


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    def call(**fields):
        fields = {"model": "", "messages": USER} | fields
        if request.param == "whole":
            return ChatCompletion.model_validate(client.chat.completions.create(**fields).to_dict())
        usage = {"include_usage": True}
        with client.chat.completions.stream(**fields, stream_options=usage) as stream:
            return stream.until_done().current_completion_snapshot

    return call


def calls_of(choice):
    calls = choice.message.tool_calls
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


def test_a_turn_with_calls(ask, model):
    model.say(TURN)
    (choice,) = ask(tools=[READ]).choices
    assert (choice.message.reasoning_content, choice.message.content.strip()) == (
        "Hmm.",
        "I'll look.",
    )
    assert calls_of(choice) == [("read", each) for each in ARGUMENTS]
    assert choice.finish_reason == "tool_calls"


def test_only_a_calls_first_delta_names_it(http, model):
    model.say(CALLS)
    response = http.post(CHAT, json=HI | DIRECT | {"tools": [READ], "stream": True})
    deltas = [d for e in events(response) for d in e["choices"][0]["delta"].get("tool_calls", ())]
    ids = set()
    for index in (0, 1):
        first, *rest = (delta for delta in deltas if delta["index"] == index)
        ids.add(first["id"])
        assert (first["type"], first["function"]["name"]) == ("function", "read")
        assert {(*delta, *delta["function"]) for delta in rest} == {
            ("index", "function", "arguments")
        }
    assert len(ids - {""}) == 2


def test_half_a_call_stays_open(ask, model):
    model.say(call_text("read", path="x" * 200))
    (choice,) = ask(tools=[READ], max_tokens=100, **DIRECT).choices
    assert choice.finish_reason == "length"
    assert choice.message.tool_calls[0].function.arguments.endswith("xxx")


def test_a_clients_own_xml_is_content(ask, model):
    text = "<execute_command>\n<command>a && b</command>\n</execute_command>"
    model.say(text)
    assert ask(**DIRECT).choices[0].message.content == text


@pytest.mark.parametrize(
    ("tools", "choice"),
    [
        ([PICK], "required"),
        ([READ, PICK], NAMED),
        (
            [READ, PICK],
            {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NAMED]}},
        ),
    ],
)
def test_a_forced_call(ask, model, tools, choice):
    model.say(CALLS)
    reply = ask(tools=tools, tool_choice=choice, parallel_tool_calls=False, **DIRECT)
    assert calls_of(reply.choices[0]) == [("pick", ONLY_ANSWER)]


def test_calls_can_be_limited(ask, model):
    model.say(CALLS)
    assert len(calls_of(ask(tools=[READ], parallel_tool_calls=False, **DIRECT).choices[0])) == 1
    assert not ask(tools=[READ], tool_choice="none", **DIRECT).choices[0].message.tool_calls


def test_response_formats(ask, model):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": NARROW_SCHEMA}}
    assert json.loads(ask(response_format=form, **DIRECT).choices[0].message.content) == ONLY_ANSWER
    model.say('{"a": 1} and so on')
    reply = ask(response_format={"type": "json_object"}, **DIRECT)
    assert json.loads(reply.choices[0].message.content) == {"a": 1}


@pytest.mark.parametrize(
    "switch",
    [
        {"enable_thinking": False},
        {"reasoning": {"effort": "none"}},
        {"reasoning": {"enabled": False}},
        {"thinking": {"type": "disabled"}},
        {"thinking": False},
        {"reasoning_budget": 0},
    ],
)
def test_other_servers_switches_for_thinking(http, model, switch):
    model.say("Yes")
    assert http.post(CHAT, json=HI | switch).json()["choices"][0]["message"]["content"] == "Yes"


def test_seeded_choices_differ_and_repeat(ask, model):
    def texts():
        either = {"64": 100, "65": 100}
        reply = ask(n=3, seed=1, max_tokens=20, logit_bias=either, **DIRECT)
        assert [(c.index, c.finish_reason) for c in reply.choices] == [
            (i, "length") for i in range(3)
        ]
        assert reply.usage.completion_tokens == 60
        assert reply.usage.prompt_tokens == len(model.tokenizer.encode(model.prompts[-1]))
        return [choice.message.content for choice in reply.choices]

    assert len(set(texts())) == 3
    assert texts() == texts()


def test_an_image_from_a_tool_becomes_a_note(http, model):
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    result = {"role": "tool", "tool_call_id": "a", "content": ["Shot: ", image]}
    assert http.post(CHAT, json={"messages": [*USER, result]}).status_code == 200
    assert "Shot: [image_url left out" in model.prompts[-1]


def test_a_history_begun_with_another_model(http, model):
    parts = [{"type": "thinking", "thinking": "Hmm."}, {"type": "refusal", "refusal": "No."}]
    call = {"id": "a", "function": {"name": "now", "arguments": "null"}}
    turn = {"role": "assistant", "content": parts, "tool_calls": [call]}
    assert http.post(CHAT, json={"messages": [*USER, turn, *USER]}).status_code == 200
    assert f"assistant\nNo.{call_text('now')}" in model.prompts[-1]
