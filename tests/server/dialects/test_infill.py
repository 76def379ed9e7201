from contextlib import closing

import httpx
import pytest

from tests.server.samples import CHAT, SCHEMA, USER
from tests.support.model_files.vocabulary import FIM, byte_vocabulary
from tests.support.scripted import CONTEXT, scripted_runtime, serving

TIMINGS = [f"timings/{a}_{b}" for a in ("prompt", "predicted") for b in ("n", "ms", "per_second")]
VIM = {
    "id_slot": 0,
    "input_prefix": "def f():\n",
    "input_suffix": "\nf()\n",
    "input_extra": [{"filename": "a.py", "text": "x = 1\n", "time": [1, 2]}],
    "prompt": "    ret",
    "n_predict": 128,
    "stop": [],
    "n_indent": 4,
    "top_k": 40,
    "top_p": 0.9,
    "stream": False,
    "samplers": ["top_k", "top_p", "infill"],
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 10**6,
    "response_fields": ["content", "truncated", "tokens_cached", *TIMINGS],
}
VSCODE = {key: VIM[key] for key in VIM.keys() - {"id_slot", "stop", "response_fields"}}
FILES = "<|repo_name|>myproject\n<|file_sep|>a.py\nx = 1\n<|file_sep|>filename\n"


@pytest.fixture(scope="module")
def coder():
    runtime, backend = scripted_runtime(vocabulary=byte_vocabulary(*FIM))
    with (
        closing(runtime),
        serving(runtime, 1) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=30) as http,
    ):
        yield lambda path, body: http.post(path, json=body).raise_for_status().json(), backend


def test_llama_vim(coder):
    post, model = coder
    model.say("urn (\n     1)\nprint()")
    blank = dict.fromkeys(("input_prefix", "input_suffix", "prompt"), "")
    warm = {"n_predict": 0, "samplers": [], "t_max_predict_ms": 1, "response_fields": [""]}
    assert post("/infill", VIM | blank | warm) == {}
    reply = post("/infill", VIM)
    rest = "def f():\n    ret<|fim_suffix|>\nf()\n<|fim_middle|>"
    assert model.prompts[-1] == f"{FILES}<|fim_prefix|>{rest}"
    assert sorted(reply) == sorted(VIM["response_fields"])
    assert (reply["content"], reply["truncated"]) == ("urn (\n     1)\n", False)
    assert reply["timings/prompt_n"] == len(model.tokenizer.encode(rest))


def test_llama_vscode_stops_at_a_line_end_once_the_time_is_up(coder):
    post, model = coder
    model.say("abc\n    def", step_seconds=0.005)
    reply = post("/infill", VSCODE | {"t_max_predict_ms": 1})
    assert (reply["content"], reply["generation_settings"]["temperature"]) == ("abc\n", 0)
    model.say("abc<|file_sep|>def")
    reply = post("/infill", VSCODE | {"temperature": 0.5})
    assert (reply["content"], reply["generation_settings"]["temperature"]) == ("abc", 0.5)


def test_far_text_is_dropped_and_code_cannot_forge_a_marker(coder):
    post, model = coder
    model.say("x")
    extra = [{"text": "e" * CONTEXT}] * 3
    long = {"input_prefix": "p" * CONTEXT + "<|fim_middle|>", "input_suffix": "s" * CONTEXT}
    reply = post("/infill", VSCODE | long | {"input_extra": extra})
    assert reply["content"] == "x" and reply["tokens_evaluated"] < CONTEXT
    assert reply["tokens_evaluated"] == len(model.tokenizer.encode(model.prompts[-1])) + 13


def test_a_suffix_in_the_other_dialects(coder):
    post, model = coder
    model.say("b")
    body = {"prompt": "a", "suffix": "c", "stream": False}
    assert post("/v1/completions", body)["choices"][0]["text"] == "b"
    assert post("/api/generate", body)["response"] == "b"
    assert list(model.prompts) == ["<|fim_prefix|>a<|fim_suffix|>c<|fim_middle|>"] * 2
    shown = post("/api/show", {"name": "any"})
    assert "insert" in shown["capabilities"] and ".Suffix" in shown["template"]


def test_apply_template_gives_the_prompt_that_chat_uses(http, model):
    tools = [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}]
    body = {"messages": USER, "tools": tools, "enable_thinking": False}
    http.post(CHAT, json=body)
    assert http.post("/apply-template", json=body).json() == {"prompt": model.prompts[-1]}
