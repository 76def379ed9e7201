"""A field that asks for a format or a limit is obeyed or refused, and history is never refused."""

import json
from contextlib import closing

import httpx
import pytest

from tests.support.scripted import scripted_runtime, serving
from tools.standin import TEMPLATE

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
DIALECTS = pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
STREAMED = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
HI = {"role": "user", "content": "Hi"}
SEVEN = {"const": 7}


def ask(http, path, stream=False, history=(HI,), **fields):
    """The answer's text."""
    body = {"input" if path == RESPONSES else "messages": list(history), "stream": stream}
    response = http.post(path, json={"enable_thinking": False} | body | fields)
    assert response.status_code == 200, response.text
    if stream:
        lines = response.text.splitlines()
        events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        return "".join(map(_streamed_text, events))
    answer = response.json()
    if path == CHAT:
        return answer["choices"][0]["message"]["content"]
    if path == MESSAGES:
        return "".join(block.get("text", "") for block in answer["content"])
    messages = (item for item in answer["output"] if item["type"] == "message")
    return "".join(part["text"] for item in messages for part in item["content"])


def _streamed_text(event):
    match event:
        case {"choices": [{"delta": {"content": text}}]} | {"delta": {"text": text}}:
            return text
        case {"type": "response.output_text.delta", "delta": text}:
            return text
    return ""


@DIALECTS
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"structured_outputs": {"choice": ["ab!"]}}, "ab!"),
        ({"structured_outputs": {"regex": r"^a/\d{0}$"}}, "a/"),
        ({"structured_outputs": {"json": json.dumps(SEVEN)}}, "7"),
        ({"structured_outputs": {"grammar": 'root ::= "q"'}}, "q"),
        ({"guided_choice": ["x"]}, "x"),
        ({"guided_json": SEVEN}, "7"),
        ({"regex": "z"}, "z"),
        ({"ebnf": 'root ::= "q"'}, "q"),
        ({"format": SEVEN}, "7"),
        ({"json_schema": {"name": "n", "schema": SEVEN}}, "7"),
        ({"response_format": {"type": "json_schema", "json_schema": SEVEN}}, "7"),
        ({"response_format": {"json_schema": {"name": "n", "schema": SEVEN}}}, "7"),
        ({"text": {"format": {"type": "json_schema", "schema": SEVEN}}}, "7"),
        ({"output_config": {"format": {"type": "json_schema", "schema": SEVEN}}}, "7"),
        ({"max_output_tokens": 2}, "ab"),
        ({"max_completion_tokens": 2}, "ab"),
        ({"max_new_tokens": 2}, "ab"),
        ({"options": {"num_predict": 2}}, "ab"),
        ({"options": {"stop": ["c"]}}, "ab"),
        ({"stop": "c"}, "ab"),
        ({"stop_sequences": ["c"]}, "ab"),
        ({"max_tokens": 2**31}, "abcd"),
        ({"max_output_tokens": 2**64, "top_k": 2**31, "reasoning_budget": 2**40}, "abcd"),
        ({"min_tokens": 0, "bad_words": [], "modalities": ["text"], "n_indent": None}, "abcd"),
    ],
    ids=str,
)
def test_what_is_obeyed(http, model, path, fields, expected):
    model.say("abcd")
    assert ask(http, path, **fields) == expected


@DIALECTS
@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"min_tokens": 5}, "min_tokens"),
        ({"stop_token_ids": [5]}, "stop_token_ids"),
        ({"bad_words": ["a"]}, "bad_words"),
        ({"grammar_lazy": True}, "grammar_lazy"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag"),
        ({"guided_json": "{"}, "not valid JSON"),
        ({"format": "yaml"}, "format"),
        ({"guided_choice": ["a"], "regex": "b"}, "two different formats"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "n"}}}, "a schema"),
        ({"response_format": {"properties": {}}}, "needs a type"),
        ({"reasoning_format": "other"}, "reasoning_format"),
    ],
    ids=str,
)
def test_what_is_refused(http, path, fields, named):
    response = http.post(path, json={"messages": [HI], "input": "Hi"} | fields)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


@DIALECTS
@STREAMED
def test_the_reasoning_is_followed_by_an_answer_whatever_it_holds(http, model, path, stream):
    thinks = {"enable_thinking": True}
    model.say("a STOP `</think>` b\n</think>\n\nYes STOP no")
    assert ask(http, path, stream, stop=["STOP", "\n\n"], **thinks) == "Yes "
    model.say("Hmm<|im_end|>...Yes")  # the end token and three more give way to the closing tag
    assert ask(http, path, stream, **thinks) == "Yes"
    model.say("12345....Yes")
    assert ask(http, path, stream, thinking_token_budget=5, **thinks) == "Yes"
    model.say("Hmm\n</think>\n\nYes")
    shown = ask(http, path, stream, reasoning_format="none", **thinks)
    assert shown == "<think>\nHmm\n</think>\n\nYes"


def calling(**function):
    return {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]}


@STREAMED
@pytest.mark.parametrize(
    ("path", "item", "shown"),
    [
        *((CHAT, calling(name="f", arguments=bad), "<function=f>") for bad in ("{", "[1]", "x", 7)),
        (CHAT, calling(name="f", arguments='{"a": 1'), "<parameter=a>\n1"),
        (CHAT, calling(name="f", arguments=json.dumps('{"a": 1}')), "<parameter=a>\n1"),
        (CHAT, calling(name="f", arguments='{"a":' * 200 + "1" + "}" * 200), "<function=f>"),
        (CHAT, calling(name="", arguments="{}"), "<function=unknown>"),
        (CHAT, {"role": "assistant", "function_call": {"name": "f"}}, "<function=f>"),
        (CHAT, {"role": "assistant", "tool_calls": [{"custom": {"name": "f", "input": "x"}}]}, "x"),
        (CHAT, {"role": "function", "name": "f", "content": "done"}, "tool\ndone"),
        (CHAT, {"role": "tool", "content": {"rows": 2}}, '{"rows": 2}'),
        (CHAT, {"role": "assistant", "content": [{"type": "server_tool_use"}, "ok"]}, "\nok<"),
        (CHAT, {"role": "user", "content": [{"type": "input_audio"}]}, "input_audio left out"),
        (CHAT, {"role": "user", "content": "See", "images": ["AAAA"]}, "image left out"),
        (RESPONSES, {"type": "compaction", "encrypted_content": "x"}, "is left out"),
        (RESPONSES, {"type": "new_kind", "role": "tool", "content": 5, "output": {}}, "Hi"),
        (RESPONSES, {"type": "function_call", "name": "f", "arguments": "{"}, "<function=f>"),
        (RESPONSES, {"type": "function_call_output", "output": {"rows": 2}}, '{"rows": 2}'),
        (RESPONSES, {"role": "user", "content": [{"type": "input_file"}]}, "input_file left out"),
        (RESPONSES, {"role": "assistant", "content": None}, "Hi"),
        (RESPONSES, {"role": "assistant", "content": ["said"]}, "said"),
        (RESPONSES, {"type": "custom_tool_call", "name": "f", "input": {"a": 1}}, '{"a": 1}'),
        (MESSAGES, {"role": "user", "content": [{"type": "document"}]}, "document left out"),
    ],
)
def test_history_is_never_refused(http, model, path, stream, item, shown):
    model.say("Fine")
    assert ask(http, path, stream, [HI, item, HI], cache_prompt=False) == "Fine"
    assert shown in model.prompts[-1]


LEVELS = (
    "{% set level = reasoning_effort | default('medium') %}"
    "{% if level not in ['low', 'medium', 'xhigh'] %}{{ raise_exception('No') }}{% endif %}"
    "[{{ level }}]"
)


def test_effort_reaches_the_template_as_the_nearest_level_that_it_has():
    runtime, model = scripted_runtime(template=LEVELS + TEMPLATE)
    nearest = {"minimal": "low", "low": "low", "high": "xhigh", "max": "xhigh", "odd": "medium"}
    with (
        closing(runtime),
        serving(runtime, 5) as url,
        httpx.Client(base_url=url, trust_env=False) as http,
    ):
        for asked, level in nearest.items():
            for path, fields in (
                (CHAT, {"reasoning_effort": asked}),
                (CHAT, {"chat_template_kwargs": {"reasoning_effort": asked}}),
                (RESPONSES, {"reasoning": {"effort": asked}}),
                (MESSAGES, {"output_config": {"effort": asked}}),
            ):
                model.say("")
                ask(http, path, **fields)
                assert model.prompts[-1].startswith(f"[{level}]")
