"""An agent's loop in each chat format and each API, through the official clients."""

import json
from contextlib import closing, contextmanager

import anthropic
import ollama
import openai
import pytest

from pintpot.chat import ToolCall
from pintpot.chat.formats import GEMMA4, HARMONY, HERMES, QWEN
from tests.oracles.llama_cpp import model_file
from tests.server.samples import SCHEMA
from tests.support.model_files.vocabulary import (
    byte_vocabulary,
    gemma_vocabulary,
    harmony_vocabulary,
)
from tests.support.sample import sampled
from tests.support.scripted import scripted_runtime, serving

FUNCTION = {"name": "read", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALLS = [ToolCall("read", {"path": 'a "é"\nb', "lines": 7}), ToolCall("read", {"path": "c"})]

# Each takes the history, adds the answer and any results, and returns what it was told.


def chat(url, history, thinking):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
        effort = "high" if thinking else "none"
        reply = client.chat.completions.create(
            model="m", messages=history, tools=TOOLS, reasoning_effort=effort
        )
    history.append(message := reply.choices[0].message)
    calls = message.tool_calls or []
    history += [{"role": "tool", "tool_call_id": call.id, "content": "42"} for call in calls]
    made = [ToolCall(call.function.name, json.loads(call.function.arguments)) for call in calls]
    return message.content or "", made, reply.timings


def responses(url, history, thinking):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
        tools, effort = [{"type": "function"} | FUNCTION], "high" if thinking else "none"
        stream = client.responses.create(
            model="m", input=history, tools=tools, reasoning={"effort": effort}, stream=True
        )
        reply = list(stream)[-1].response
    history += reply.output
    calls = [item for item in reply.output if item.type == "function_call"]
    history += [
        {"type": "function_call_output", "call_id": c.call_id, "output": "42"} for c in calls
    ]
    return (
        reply.output_text,
        [ToolCall(c.name, json.loads(c.arguments)) for c in calls],
        reply.timings,
    )


def messages(url, history, thinking):
    with anthropic.Anthropic(base_url=url, api_key="none") as client:
        reply = client.messages.create(
            model="m",
            max_tokens=999,
            messages=history,
            tools=[{"name": "read", "input_schema": SCHEMA}],
            thinking={"type": "adaptive" if thinking else "disabled"},
            output_config={"effort": "high"},
        )
    history.append({"role": "assistant", "content": reply.content})
    calls = [block for block in reply.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "42"} for call in calls]
    history += [{"role": "user", "content": results}] * bool(results)
    text = "".join(block.text for block in reply.content if block.type == "text")
    return text, [ToolCall(call.name, call.input) for call in calls], reply.timings


def ollamas(url, history, thinking):
    with ollama.Client(url, trust_env=False) as client:
        bodies = []
        client._client.event_hooks["response"] = [lambda response: bodies.append(response.read())]
        message = client.chat("m", history, tools=TOOLS, think=thinking and "high").message
    calls = [call.function for call in message.tool_calls or ()]
    history += [message, *({"role": "tool", "content": "42"} for _ in calls)]
    made = [ToolCall(call.name, call.arguments) for call in calls]
    return message.content, made, json.loads(bodies[0])["timings"]


@contextmanager
def served(name, request):
    if name in ("gemma4", "harmony"):
        template = ""
    elif name == "qwen3.8":
        template = (
            request.getfixturevalue("shared_dir") / "data/templates/qwen3.8.jinja"
        ).read_text()
    else:
        template = model_file(f"templates/{name}.jinja").read_text()
    vocabulary = {"gemma4": gemma_vocabulary, "harmony": harmony_vocabulary}.get(
        name, byte_vocabulary
    )
    runtime, backend = scripted_runtime(
        "llama", template=template, vocabulary=vocabulary(), context=8192, temperature=0
    )
    with closing(runtime), serving(runtime, 1) as url:
        yield url, backend, runtime.template


FORMATS = {
    "gemma4": GEMMA4,
    "harmony": HARMONY,
    "qwen3.8": QWEN,
    "Qwen-Qwen3-0.6B": HERMES,
    "Qwen3-Coder": QWEN,
}


@pytest.fixture(
    scope="module",
    params=sampled(FORMATS, ["gemma4", "harmony"]),
)
def model(request):
    with served(request.param, request) as (url, backend, template):
        assert template.format is FORMATS[request.param]
        yield url, backend, template


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("turn", [chat, responses, messages, ollamas])
def test_each_step_reuses_all_that_came_before(model, turn, thinking):
    url, backend, template = model
    form = template.format

    def ask(text, calls=()):
        def reply(prompt):
            opening = "" if prompt.rstrip().endswith(form.think_open.strip()) else "<think>\n"
            thinks = thinking and form.can_think(template.source)
            thought = f"{opening}Hm.{form.end_of_reasoning}" * thinks
            return thought + (form.write_calls(text, calls) if calls else form.text_open + text)

        backend.respond(reply)
        said, made, timings = turn(url, history, thinking)
        assert (said, made) == (text, list(calls))
        prompt = timings["cache_n"] + timings["prompt_n"]
        return timings["cache_n"], prompt, prompt + timings["predicted_n"] - 1

    history = [{"role": "user", "content": f"Go, {turn.__name__} {thinking}."}]
    _, _, first = ask("I'll look.", CALLS[:1])
    cached, _, second = ask("", CALLS[: 1 if form is HARMONY else 2])
    assert cached >= first
    cached, _, _ = ask("Done.")
    assert cached >= second
    history.append({"role": "user", "content": "Thanks."})
    cached, _, _ = ask("Welcome.")
    assert cached > second  # only the last answer loses its reasoning
