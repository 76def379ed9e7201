"""Anthropic's Messages, through the official client."""

import json
import threading
from itertools import chain, islice

import anthropic
import pytest

from pintpot.server.dialects.anthropic.request import MessagesBody
from pintpot.server.dialects.anthropic.response import MessagesBuilder
from tests.server.samples import (
    ARGUMENTS,
    HI,
    MESSAGES,
    NARROW_SCHEMA,
    ONLY_ANSWER,
    SCHEMA,
    TURN,
    USER,
    events,
    own_server,
)
from tests.support.scripted import CONTEXT, call_text

PLAIN = {"thinking": {"type": "disabled"}}
ASK = {"model": "claude-any", "messages": USER, "max_tokens": 1000} | PLAIN
THINK = {"thinking": {"type": "adaptive"}}
TOOLS = {"tools": [{"name": "read", "input_schema": SCHEMA}]}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}


@pytest.fixture(params=["whole", "streamed"])
def ask(request, claude):
    def streamed(**fields):
        with claude.messages.stream(**ASK | fields) as stream:
            return stream.get_final_message()

    def whole(**fields):
        reply = claude.messages.create(**ASK | fields)
        return anthropic.types.Message.model_validate(reply.to_dict())

    return whole if request.param == "whole" else streamed


def test_text_comes_first_if_thinking_is_off(ask, model):
    model.say("Café 😀")
    reply = ask()
    assert [(block.type, block.text) for block in reply.content] == [("text", "Café 😀")]
    assert (reply.stop_reason, reply.usage.output_tokens) == ("end_turn", 11)


def test_the_reply_names_the_model_that_was_asked_for(ask, http, model):
    assert ask().model == "claude-any"
    assert http.post(MESSAGES, json=HI).json()["model"] == "scripted"


@pytest.mark.parametrize(("reasoning", "usual"), [("auto", "thinking"), ("off", "text")])
def test_it_thinks_by_default_as_the_other_routes_do(reasoning, usual):
    with own_server({"reasoning": reasoning}) as (http, model):
        model.say("a</think>b")
        for switch, first in (({}, usual), (PLAIN, "text"), (THINK, "thinking")):
            assert http.post(MESSAGES, json=HI | switch).json()["content"][0]["type"] == first


def test_a_turn_with_calls_and_its_replay(ask, model):
    model.say(TURN)
    reply = ask(**THINK, **TOOLS)
    thinking, text, *calls = reply.content
    assert (thinking.thinking, text.text.strip(), reply.stop_reason) == (
        "Hmm.",
        "I'll look.",
        "tool_use",
    )
    assert thinking.signature
    assert [(call.name, call.input) for call in calls] == [("read", each) for each in ARGUMENTS]

    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    results = [
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": [image]},
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": "gone", "is_error": True},
        {"type": "text", "text": "Go on.", "cache_control": {"type": "ephemeral"}},
    ]
    turns = [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    ask(**THINK, **TOOLS, messages=USER + turns, extra_body={"preserve_thinking": True})
    assert model.prompts[-1].endswith(
        f"<think>\nHmm.\n</think>\n\n{text.text}"
        + "".join(call_text("read", **each) for each in ARGUMENTS)
        + "<|im_end|>\n<|im_start|>tool\nError: gone<|im_end|>\n"
        "<|im_start|>tool\n[image left out: this model reads only text]<|im_end|>\n"
        "<|im_start|>user\nGo on.<|im_end|>\n<|im_start|>assistant\n<think>\n"
    )


def test_input_tokens_leave_out_those_reused(ask, claude, model):
    def system(code):
        header = f"x-anthropic-billing-header: cc_version=2; cch={code};"
        return [{"type": "text", "text": header}, {"type": "text", "text": "Be brief."}]

    count = claude.messages.count_tokens(
        model="", messages=USER, system=system("a"), **TOOLS | PLAIN
    )
    ask(system=system("b"), **TOOLS)
    usage = ask(system=system("c"), **TOOLS).usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (1, count.input_tokens - 1)


def test_a_late_system_message_stays_in_place(ask, model):
    ask(system="First.", messages=[*USER, {"role": "system", "content": "Late."}])
    assert "First.<|im_end|>\n<|im_start|>user\nHi" in model.prompts[-1]
    assert model.prompts[-1].index("Late.") > model.prompts[-1].index("Hi")


def test_endings(ask, model):
    model.say("one END two")
    reply = ask(stop_sequences=["END"])
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "END")
    assert ask(max_tokens=2).stop_reason == "max_tokens"


def test_a_full_context_is_told_from_the_limit(ask, claude, model):
    messages = [{"role": "user", "content": "x" * (CONTEXT - 60)}]
    room = CONTEXT - claude.messages.count_tokens(model="", messages=messages, **PLAIN).input_tokens
    model.say("y" * 100)
    replies = [ask(messages=messages, max_tokens=limit) for limit in (room - 1, room + 1)]
    assert [(reply.stop_reason, reply.usage.output_tokens) for reply in replies] == [
        ("max_tokens", room - 1),
        ("model_context_window_exceeded", room),
    ]


def test_half_a_call_never_looks_whole(claude, http, model):
    model.say(call_text("read", path="x" * 200))
    cut = ASK | TOOLS | {"max_tokens": 100}
    reply = claude.messages.create(**cut)
    assert (reply.content, reply.stop_reason) == ([], "max_tokens")
    *stream, ending, _ = events(http.post(MESSAGES, json=cut | {"stream": True}))
    assert "content_block_stop" not in [event["type"] for event in stream]
    assert ending["delta"]["stop_reason"] == "max_tokens"


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "pick"}])
def test_a_forced_call(ask, model, choice):
    model.say("I would rather not.")
    tools = [{"name": "pick", "input_schema": NARROW_SCHEMA, "strict": True}]
    reply = ask(tools=tools, tool_choice=choice | {"disable_parallel_tool_use": True})
    assert [(block.name, block.input) for block in reply.content] == [("pick", ONLY_ANSWER)]


def test_an_output_format(ask, model):
    reply = ask(output_config={"format": {"type": "json_schema", "schema": NARROW_SCHEMA}})
    assert json.loads(reply.content[0].text) == ONLY_ANSWER


def test_a_thinking_budget(ask, model):
    model.say("abcdefghijklmnopqrstuvwxyz" * 3)
    thinking, text = ask(thinking={"type": "enabled", "budget_tokens": 10}).content
    assert (thinking.thinking[:10], "z" in thinking.thinking, text.type) == (
        "abcdefghij",
        False,
        "text",
    )


def test_a_last_assistant_message_is_continued(ask, model):
    model.say("is")
    reply = ask(messages=[*USER, {"role": "assistant", "content": "Par"}])
    assert (model.prompts[-1][-3:], reply.content[0].text) == ("Par", "is")


def test_the_model_is_told_that_it_lacks_anthropics_own_tools(ask, model):
    ask(system="Be brief.", tools=[SEARCH, *TOOLS["tools"]])
    offered, rest = model.prompts[-1].split("<|im_start|>system\n")
    assert ("web_search" in offered, '"read"' in offered) == (False, True)
    assert rest.startswith("Be brief.\n\nThese tools are not available here: web_search.")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [SEARCH], "tool_choice": {"type": "auto"}}, "web_search"),  # Claude Code's
        ({"tools": [{"type": "code_execution_20250825", "name": "code_execution"}]}, "code_exec"),
        ({"extra_body": {"mcp_servers": [{"type": "url", "name": "docs"}]}}, "mcp_servers"),
        (
            {
                "tools": [SEARCH, *TOOLS["tools"]],
                "tool_choice": {"type": "tool", "name": "web_search"},
            },
            "web_search",
        ),
    ],
)
def test_a_request_that_depends_on_one_is_refused(ask, fields, named):
    with pytest.raises(anthropic.BadRequestError, match=f"cannot run {named}"):
        ask(**fields)


def test_one_that_may_not_be_called_does_no_harm(ask, model):
    ask(tools=[SEARCH], tool_choice={"type": "none"})
    assert "web_search" not in model.prompts[-1]


def test_context_overflow(ask, claude):
    messages = [{"role": "user", "content": "x" * CONTEXT}]
    count = claude.messages.count_tokens(model="", messages=messages, **PLAIN).input_tokens
    with pytest.raises(anthropic.BadRequestError) as caught:
        ask(messages=messages)
    message = f"prompt is too long: {count} tokens > {CONTEXT} maximum"
    error = {"type": "invalid_request_error", "message": message}
    assert caught.value.body == {"type": "error", "error": error}


def test_a_failed_step_reaches_the_client(ask, model):
    model.say("", error=MemoryError("no room"))
    with pytest.raises(anthropic.APIStatusError, match="no room") as caught:
        ask()
    assert caught.value.body["error"]["type"] == "api_error"


def test_a_slow_prompt_gets_pings(http, model):
    model.say("", step_seconds=0.5)
    stream = events(http.post(MESSAGES, json=HI | {"stream": True}))
    assert [event["type"] for event in stream[:2]] == ["message_start", "ping"]


@pytest.mark.parametrize(("fields", "kind"), [({}, "text"), (THINK, "thinking")])
def test_a_long_wait_gets_empty_deltas_too(claude, model, monkeypatch, fields, kind):
    monkeypatch.setattr("pintpot.server.dialects.anthropic.response.PINGS_IN_A_ROW", 1)
    waited = threading.Event()
    model.respond(lambda _: "Late" if waited.wait(10) else "Never")
    with claude.messages.stream(**ASK | fields) as stream:
        deltas = (event.delta for event in stream if event.type == "content_block_delta")
        first = [getattr(delta, kind) for delta in islice(deltas, 2)]
        waited.set()
        block = stream.get_final_message().content[0]
    assert (first, getattr(block, kind)) == (["", ""], "Late")


def test_empty_deltas_change_nothing_wherever_they_fall(claude, model, monkeypatch):
    monkeypatch.setattr("pintpot.server.dialects.anthropic.response.PINGS_IN_A_ROW", 0)
    usual = MessagesBuilder.on_piece
    monkeypatch.setattr(
        MessagesBuilder,
        "on_piece",
        lambda self, *piece: chain(self.keep_alive(), usual(self, *piece)),
    )
    model.say(TURN)
    with claude.messages.stream(**ASK | THINK | TOOLS) as stream:
        thinking, *rest = stream.get_final_message().content
    assert thinking.thinking == "Hmm."
    assert "".join(block.text for block in rest if block.type == "text").strip() == "I'll look."
    assert [block.input for block in rest if block.type == "tool_use"] == ARGUMENTS


def test_the_beta_route_and_the_models(claude, model):
    model.say("Yes")
    assert claude.beta.messages.create(**ASK, betas=["any"]).content[0].text == "Yes"
    (listed,) = claude.models.list()
    assert anthropic.types.ModelInfo.model_validate(listed.to_dict()).max_input_tokens == CONTEXT


@pytest.mark.parametrize("from_tool", [False, True])
def test_search_results_and_documents_of_text_are_read(ask, model, from_tool):
    texts = [{"type": "text", "text": text} for text in ("One.", "Two.")]
    blocks = [
        {"type": "search_result", "title": "Notes", "source": "notes.md", "content": texts},
        {"type": "document", "source": {"type": "content", "content": texts}},
        {"type": "document", "source": {"type": "content", "content": "Three."}},
    ]
    result = [{"type": "tool_result", "tool_use_id": "a", "content": blocks}]
    ask(messages=[{"role": "user", "content": result if from_tool else blocks}])
    assert "Notes (notes.md)\nOne.\nTwo.\nOne.\nTwo.\nThree.<|im_end|>" in model.prompts[-1]


CALL = {"type": "tool_use", "id": "a", "name": "read"}
RESULT = {"type": "tool_result", "tool_use_id": "a"}
SEARCHED = [
    {"type": "redacted_thinking", "data": "x"},
    {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "q"}},
    {"type": "web_search_tool_result", "tool_use_id": "s", "content": {"error_code": "x"}},
    {"type": "code_execution_tool_result", "tool_use_id": "s", "content": {"content": [5]}},
]


@pytest.mark.parametrize(
    ("role", "content", "read_as"),
    [
        ("assistant", [*SEARCHED, {"type": "text", "text": "Found."}], "assistant\nFound."),
        ("assistant", [{"type": "thinking"}, {"type": "text"}], "assistant\n"),
        ("assistant", [{"type": "tool_use", "id": "a"}], "assistant\n"),
        ("assistant", [{"type": "tool_use", "name": "read"}], f"assistant\n{call_text('read')}"),
        ("assistant", [CALL | {"id": 5, "input": [1]}], f"assistant\n{call_text('read')}"),
        ("assistant", [CALL | {"input": '{"n": 1}'}], f"assistant\n{call_text('read', n=1)}"),
        ("assistant", None, "assistant\n"),
        ("user", [{"type": "tool_result", "content": "Lost."}], "tool\nLost."),
        ("user", [RESULT | {"content": {"lines": 7}, "is_error": "?"}], 'tool\n{"lines": 7}'),
        ("user", [RESULT | {"content": ["One.", None, {"text": "Two."}]}], "tool\nOne.\nTwo."),
        ("user", {"type": "text", "text": "Alone."}, "user\nAlone."),
        ("developer", "Late.", "user\nLate."),
    ],
)
def test_no_shape_of_block_ends_a_conversation(http, model, role, content, read_as):
    body = {"messages": [*USER, {"role": role, "content": content}, *USER]}
    assert http.post(f"{MESSAGES}/count_tokens", json=body).status_code == 200
    assert http.post(MESSAGES, json=body).status_code == 200
    assert f"Hi<|im_end|>\n<|im_start|>{read_as}<|im_end|>\n<|im_start|>user" in model.prompts[-1]


@pytest.mark.parametrize("kind", ["image", "hologram"])
def test_other_blocks_reach_the_conversation_from_every_role(kind):
    block = {"type": kind, "source": {"type": "base64", "data": "AAAA"}}
    turns = [{"role": role, "content": [block]} for role in ("user", "assistant", "system")]
    body = MessagesBody.model_validate({"system": [block], "messages": turns})
    conversation = body.prompt()
    assert [message["content"] for message in conversation.messages] == [[block]] * 4
