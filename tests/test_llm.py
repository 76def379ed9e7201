import gc
import json
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from pintpot import LLM
from pintpot.chat import Conversation
from pintpot.chat.calls import whole_calls
from pintpot.errors import RequestError, SettingsError
from pintpot.formats.mapped_file import FileWatcher
from pintpot.runtime import Loaded, Runtime, TextRequest
from tests.support.scripted import scripted_runtime
from tests.support.tools import tool


@pytest.fixture(scope="module")
def llm(demo_model):
    with LLM(demo_model, ctx_size=512, temperature=0) as llm:
        yield llm


def test_generate(llm):
    answer = llm.generate("1, 2, 3, 4,", max_tokens=12, stop=" 7")
    assert (str(answer), answer.finish_reason) == (" 5, 6,", "stop")


def test_chat_and_stream_agree(llm):
    question = "What is the capital of France?"
    answer = llm.chat([{"role": "user", "content": question}], max_tokens=20)
    assert "Paris" in answer.content
    assert "".join(piece.content for piece in llm.stream(question, max_tokens=20)) == answer.content


def test_a_trained_model_is_held_to_a_schema(llm):
    city = {"type": "string", "maxLength": 12}
    schema = tool("f", {"capital": city}, additionalProperties=False)["function"]["parameters"]
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    answer = llm.chat("What is the capital of France?", response_format=wanted, max_tokens=30)
    assert (json.loads(answer.content), answer.finish_reason) == ({"capital": "Paris"}, "stop")
    assert llm.generate("1, 2, 3, 4,", grammar='root ::= " " [0-9] "!"').content == " 5!"


def test_a_trained_model_makes_the_call_that_it_must(llm):
    tools = [tool("other", {}), tool("go", {"city": {"enum": ["Oslo", "Paris"]}})]
    options = {"tools": tools, "tool_choice": {"type": "function", "function": {"name": "go"}}}
    answer = llm.chat("Which city is the capital of France?", **options)
    assert [(call.name, call.arguments) for call in answer.calls] == [("go", {"city": "Paris"})]
    assert (answer.content, answer.finish_reason) == ("", "tool_calls")
    pieces = llm.stream("Which city is the capital of France?", **options)
    assert whole_calls(call for piece in pieces for call in piece.calls) == answer.calls


def test_a_misspelt_option_is_named(llm):
    with pytest.raises(RequestError, match="'temprature'"):
        llm.generate("Hi", temprature=1)


@pytest.fixture(scope="module")
def tiny(standin):
    with LLM(standin(), ctx_size=64, threads=1, parallel=None, top_p=None) as llm:
        yield llm


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("top_k", 2.5),
        ("temperature", "0"),
        ("seed", 1.5),
        ("max_tokens", 2.5),
        ("stop", [1]),
        ("logit_bias", [[1, 2]]),
        ("logit_bias", {1: "much"}),
        ("tools", 1),
        ("tool_choice", "always"),
        ("tool_choice", "required"),
        ("tool_choice", {"function": {"name": "missing"}}),
        ("response_format", {"type": "xml"}),
        ("grammar", 1),
        ("thinking", "no"),
        ("reasoning_budget", -2),
        ("chat_template_kwargs", "quiet"),
    ],
)
def test_an_option_of_the_wrong_type_is_named(tiny, name, value):
    with pytest.raises(RequestError, match=name):
        tiny.chat("Hi", **{name: value})


@pytest.mark.parametrize("prompt", [b"Hi", ["one", "two"], [{"role": "user"}], None, [[1]], [1.0]])
def test_what_is_not_one_prompt_is_refused(tiny, prompt):
    with pytest.raises(RequestError, match="token id"):
        tiny.generate(prompt)


def test_none_is_the_default_and_minus_one_no_limit(tiny):
    answer = tiny.chat("Hi", max_tokens=-1, ignore_eos=True, stop=None, tools=None, top_k=None)
    assert answer.prompt_tokens + len(answer.tokens) == 64


@pytest.mark.parametrize(
    ("setting", "named"), [({"n_ctx": 9}, "ctx_size"), ({"threads": "2"}, "-t")]
)
def test_a_bad_setting_is_named(setting, named):
    with pytest.raises(SettingsError, match=named):
        LLM("missing.gguf", **setting)


def test_closing_frees_the_weights(standin):
    with LLM(standin(), ctx_size=64, mmap=False) as llm:
        checkpoint = weakref.ref(llm._runtime.checkpoint)
    gc.collect()
    assert checkpoint() is None


def test_a_program_can_end_in_the_middle_of_two_models_answers(standin):
    program = (
        "import sys; from pintpot import LLM\n"
        "models = [LLM(sys.argv[1], ctx_size=65536, threads=1) for _ in range(2)]\n"
        "streams = [model.stream('Hi', ignore_eos=True) for model in models]\n"
        "for stream in streams: next(stream)"
    )
    line = [sys.executable, "-c", program, standin()]
    result = subprocess.run(line, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")


def test_threads_share_a_model_and_closing_ends_it(standin):
    before = set(threading.enumerate())
    with LLM(standin(), ctx_size=256) as llm, ThreadPoolExecutor() as pool:

        def draw(seed):
            return llm.generate([1, 2, 3], max_tokens=6, seed=seed, ignore_eos=True).tokens

        first, again, other = pool.map(draw, [1, 1, 2])
    assert first == again != other
    assert set(threading.enumerate()) <= before
    with pytest.raises(RequestError, match="closed"):
        llm.generate("Hi")


@pytest.mark.parametrize(
    ("architecture", "thinking", "flags", "asked", "expected"),
    [
        ("llama", False, {}, {}, (0.9, 40, 0.95, 0.05, 0)),  # the file's, then llama-server's
        ("qwen35moe", None, {}, {}, (0.9, 20, 0.95, 0, 0)),
        ("qwen35moe", True, {}, {}, (0.9, 20, 0.95, 0, 1.5)),
        ("qwen35moe", False, {}, {}, (0.7, 20, 0.8, 0, 1.5)),
        ("qwen35moe", False, {"temperature": 2, "top_k": 5}, {"top_k": 0}, (2, 0, 0.8, 0, 1.5)),
    ],
)
def test_where_sampling_comes_from(architecture, thinking, flags, asked, expected):
    chat = Conversation([{"role": "user", "content": "Hi"}], (), {"enable_thinking": thinking})
    with closing(scripted_runtime(architecture, **flags)[0]) as runtime:
        s = runtime.prepare(TextRequest("Hi" if thinking is None else chat, asked)).request.sampling
    assert (s.temperature, s.top_k, s.top_p, s.min_p, s.presence_penalty) == expected


def test_a_files_sampling_that_is_out_of_range_is_passed_over():
    runtime, backend = scripted_runtime()
    runtime.close()
    odd = {"temperature": -1.0, "top_k": float("nan"), "repeat_penalty": 0.0, "top_p": 0.5}
    checkpoint = replace(runtime.checkpoint, sampling=odd)
    loaded = Loaded(checkpoint, None, runtime.plan, backend, FileWatcher())
    with closing(Runtime(loaded, {})) as runtime:
        s = runtime.sampling("raw", {})
    assert (s.temperature, s.top_k, s.repeat_penalty, s.top_p) == (1, 20, 1, 0.5)


FORKING = """
import os, sys
from pintpot import LLM
from pintpot.errors import RequestError

llm = LLM(sys.argv[1], ctx_size=256, threads=2)
llm.generate([1, 2], max_tokens=2)
if os.fork() == 0:
    try:
        llm.generate([1, 2], max_tokens=2)
    except RequestError as error:
        print(error)
    llm.close()
else:
    print(os.wait()[1], len(llm.generate([1], max_tokens=3, ignore_eos=True).tokens))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_an_error_and_can_exit(standin):
    command = [sys.executable, "-c", FORKING, standin()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    child, parent = done.stdout.splitlines()
    assert "before the process forked" in child
    assert parent == "0 3"
