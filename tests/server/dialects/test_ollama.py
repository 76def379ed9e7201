"""Chat and generate, through the official client and as Open WebUI sends them."""

import json
from contextlib import closing

import ollama
import pytest

from tests.server.samples import ARGUMENTS, NARROW_SCHEMA, ONLY_ANSWER, SCHEMA, TURN, USER
from tests.support.images import image_file
from tests.support.scripted import CONTEXT, ScriptedEncoder, scripted_runtime, serving

TOOLS = [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}]


@pytest.fixture(scope="module")
def official(scripted):
    with ollama.Client(scripted[0], trust_env=False) as client:
        yield client


def lines(response):
    assert response.headers["content-type"] == "application/x-ndjson"
    return [json.loads(line) for line in response.text.splitlines()]


def test_thinking_text_and_calls_whole_and_streamed(official, model):
    model.say(TURN)
    whole = official.chat("any", USER, tools=TOOLS)
    parts = list(official.chat("any", USER, tools=TOOLS, stream=True))
    for messages in ([whole.message], [part.message for part in parts]):
        assert "".join(each.thinking or "" for each in messages) == "Hmm."
        assert "".join(each.content for each in messages) == "I'll look."
        calls = [call.function for each in messages for call in each.tool_calls or ()]
        assert [(call.name, call.arguments) for call in calls] == [("read", a) for a in ARGUMENTS]
    assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
    for last in (whole, parts[-1]):
        assert (last.model, last.done_reason) == ("any", "stop")
        assert last.eval_count == len(model.tokenizer.encode(TURN)) + 1
        assert last.prompt_eval_count == len(model.tokenizer.encode(model.prompts[-1]))
        assert last.total_duration > last.eval_duration > 0


def test_calls_and_results_go_back_into_the_prompt(official, model):
    model.say(TURN)
    answer = official.chat("any", USER, tools=TOOLS).message
    results = [{"role": "tool", "tool_name": "read", "content": text} for text in ("one", "two")]
    official.chat("any", [*USER, answer, *results], tools=TOOLS)
    prompt = model.prompts[-1]
    assert prompt.index("007") < prompt.index("\none<") < prompt.index("\ntwo<")


def test_half_a_call_is_not_sent(official, model):
    model.say(TURN)
    limit = len(model.tokenizer.encode(TURN)) - 30
    reply = official.chat("any", USER, tools=TOOLS, options={"num_predict": limit})
    assert (reply.done_reason, len(reply.message.tool_calls)) == ("length", 1)


def test_options_format_and_logprobs(official, model):
    def ask(**fields):
        return official.generate("any", "Hi", think=False, **fields)

    model.say("a\u2028b\x85cd")
    assert "".join(part.response for part in ask(stream=True)) == "a\u2028b\x85cd"
    model.say("abcd")
    assert ask(options={"num_predict": 0, "num_ctx": 2, "num_gpu": 0}).response == "abcd"
    assert ask(options={"stop": ["c"]}).response == "ab"
    assert json.loads(ask(format=NARROW_SCHEMA).response) == ONLY_ANSWER
    flat = {"temperature": 999, "top_k": 0, "top_p": 1, "min_p": 0, "num_predict": 9}
    hot = [ask(options=flat | {"seed": seed}) for seed in (1, 1, 2)]
    assert hot[0].response == hot[1].response != hot[2].response
    scores = ask(logprobs=True, top_logprobs=2).logprobs
    assert [(each.token, len(each.top_logprobs)) for each in scores[:2]] == [("a", 2), ("b", 2)]


def test_generate_uses_the_template_unless_raw(official, model):
    model.say("Hm</think>Yes")
    reply = official.generate("any", "Hi", system="Be brief", think="high")
    assert (reply.thinking, reply.response) == ("Hm", "Yes")
    assert model.prompts[-1].startswith("<|im_start|>system\nBe brief")
    assert official.generate("any", "Hi", raw=True).response == "Hm</think>Yes"
    assert model.prompts[-1] == "Hi"


def test_images_are_base64_and_nothing_else(tmp_path):
    runtime, _ = scripted_runtime(encoder=(encoder := ScriptedEncoder()))
    (path := tmp_path / "a.png").write_bytes(image_file((9, 8, 7)))
    with (
        closing(runtime),
        serving(runtime, 1) as url,
        ollama.Client(url, trust_env=False) as client,
    ):
        client.chat("any", [USER[0] | {"images": [path]}])
        client.generate("any", "Hi", images=[image_file((1, 2, 3))])
        assert encoder.colours == [(9, 8, 7), (1, 2, 3)]
        assert "vision" in client.show("any").capabilities
        named = client._client.post("/api/generate", json={"images": [f"file://{path}"]})
        assert (named.status_code, len(encoder.colours)) == (400, 2)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/api/chat", {"messages": [{"role": "user", "content": "x" * CONTEXT}]}, str(CONTEXT)),
        ("/api/chat", {"messages": [{"content": "x"}]}, "messages[0].role"),
        ("/api/chat", {"messages": USER, "options": {"temperature": "hot"}}, "temperature"),
        ("/api/chat", {"messages": USER, "keep_alive": "soon"}, "keep_alive"),
        ("/api/generate", {"prompt": "x", "context": [1]}, "/api/chat"),
        ("/api/generate", {"prompt": "x", "template": "Q: {{ .Prompt }}"}, "template"),
        ("/api/generate", {"prompt": "x", "raw": True, "system": "y"}, "system"),
        ("/api/generate", {"prompt": "x", "suffix": "y"}, "fill-in-the-middle"),
        ("/api/embed", {"input": "x"}, "not an embedding model"),
        ("/api/show", {}, "model"),
    ],
)
def test_an_error_is_a_string(http, path, body, cause):
    response = http.post(path, json=body)
    assert response.status_code == 400 and cause in response.json()["error"]


def test_a_failure_ends_the_stream_with_an_error():
    runtime, backend = scripted_runtime()
    backend.say("", error=RuntimeError("broken"))
    with (
        closing(runtime),
        serving(runtime, 1) as url,
        ollama.Client(url, trust_env=False) as client,
        pytest.raises(ollama.ResponseError, match="broken"),
    ):
        list(client.chat("any", USER, stream=True))


def test_it_streams_by_default_and_every_line_is_a_message(http, model):
    model.say("ab", step_seconds=0.3)  # long enough for keep-alives
    body = {"messages": USER, "think": False, "return_progress": True, "cache_prompt": False}
    found = lines(http.post("/api/chat", json=body))
    assert "".join(line["message"]["content"] for line in found) == "ab"
    assert any("prompt_progress" in line for line in found)


def test_open_webui(http, model):
    assert tuple(map(int, http.get("/api/version").json()["version"].split("."))) >= (0, 6, 4)
    (listed,), (running,) = (http.get(f"/api/{each}").json()["models"] for each in ("tags", "ps"))
    assert listed["model"] == running["name"] == "scripted:latest"  # it adds the tag to any name
    call = {"index": 0, "id": "a", "function": {"name": "read", "arguments": {"path": "p"}}}
    messages = [
        *USER,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "found", "tool_call_id": "a"},
    ]
    body = {"model": listed["model"], "messages": messages, "tools": TOOLS, "metadata": {}}
    model.say(TURN)
    found = lines(http.post("/api/chat", json=body | {"stream": True, "options": {}}))
    calls = [call for line in found for call in line["message"].get("tool_calls", ())]
    assert [call["index"] for call in calls] == [0, 1] and calls[0]["id"] != calls[1]["id"]
    assert "found" in model.prompts[-1]
    title = http.post("/api/chat", json=body | {"stream": False, "num_predict": 2}).json()
    assert (title["eval_count"], title["done_reason"]) == (2, "length")
