"""A real `pintpot serve` process, through the official client."""

import signal
import sys

import httpx
import openai
import psutil
import pytest

from tests.support import command
from tests.support.command import served

CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]


def client_of(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def demo(demo_model):
    with served("-m", "demo", "-c", 1024, "--temp", 0) as (url, _), client_of(url) as client:
        yield client


def test_the_demo_answers(demo):
    ask = {"model": "demo", "messages": CAPITAL, "max_tokens": 40}
    choice = demo.chat.completions.create(**ask).choices[0]
    assert ("Paris" in choice.message.content, choice.finish_reason) == (True, "stop")
    chunks = demo.chat.completions.create(**ask, stream=True)
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == choice.message.content


def test_a_growing_conversation_reads_only_its_new_tokens(demo):
    first = demo.chat.completions.create(model="demo", messages=CAPITAL, max_tokens=40)
    messages = [*CAPITAL, first.choices[0].message, {"role": "user", "content": "And of Italy?"}]
    second = demo.chat.completions.create(model="demo", messages=messages, max_tokens=40)
    assert "Rome" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


@pytest.mark.parametrize("thinking", [True, False])
def test_so_does_one_whose_template_drops_the_think_block(standin, qwen_template, thinking):
    switch = {"chat_template_kwargs": {"enable_thinking": thinking}}
    messages, before = [], 0
    model = standin(template=qwen_template)
    with served("-m", model, "-c", 2048) as (url, _), client_of(url) as client:
        for turn in range(3):
            messages.append({"role": "user", "content": f"Question {turn}, at some length. " * 5})
            reply = client.chat.completions.create(
                model="", messages=messages, max_tokens=20, seed=1, extra_body=switch
            )
            # The history differs from the last prompt's `<think>`, at most 6 tokens from its end.
            assert reply.usage.prompt_tokens_details.cached_tokens >= before - 6
            before = reply.usage.prompt_tokens
            messages.append(reply.choices[0].message)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_busy_server_quietly(standin, how):
    endless = {"prompt": "Hi", "stream": True, "ignore_eos": True}
    with (
        served("-m", standin(), "-c", 65536, "-t", 1) as (url, process),
        httpx.stream("POST", f"{url}/completion", json=endless, timeout=30) as response,
    ):
        lines = response.iter_lines()
        next(lines)
        process.send_signal(how)
        assert "stopped before" in [line for line in lines if line][-1]
        assert (process.wait(10), "Traceback" in process.stderr.read()) == (0, False)


def test_the_log_says_how_much_was_reused(standin):
    with served("-m", standin(), "-c", 256) as (url, process):
        for _ in range(2):
            httpx.post(f"{url}/completion", json={"prompt": [1, 2, 3], "n_predict": 1}, timeout=30)
        process.terminate()
        assert "prompt of 3 tokens: 2 reused" in process.stderr.read()


def test_a_log_that_nobody_reads_stalls_nothing(standin):
    with (
        served("-m", standin(), "-c", 256, "-v", "--api-key", "secret") as (url, process),
        httpx.Client(base_url=url, timeout=30) as http,
    ):
        for _ in range(400):  # their lines are more than a pipe holds
            http.get("/" + "x" * 200)
        ask = {"json": {"prompt": [1], "n_predict": 1}}
        assert http.post("/completion", **ask).status_code == 401
        assert http.post("/completion", **ask, headers={"x-api-key": "secret"}).status_code == 200
        process.terminate()
        assert process.wait(30) == 0
        assert ": 404 in" in process.stderr.read()


def test_props_has_the_plan(standin):
    with served("-m", standin(), "-c", 256, "--device", "cpu") as (url, _):
        props = httpx.get(f"{url}/props").json()
    (ram,) = props["plan"]["memory"]["devices"]
    assert (props["device"], props["kernel_launches"], ram["kind"]) == ("cpu", 0, "ram")
    assert 0 < ram["parts"]["weights"] + ram["parts"]["kv"] < ram["peak"]


STUCK_SAVE = """
import sys, time, pintpot.cli, pintpot.cli.serve, pintpot.runtime
pintpot.runtime.Runtime.close = lambda self: time.sleep(600)
pintpot.cli.serve._SAVE_SECONDS = float(sys.argv[1])
sys.exit(pintpot.cli.main(sys.argv[2:]))
"""


@pytest.mark.full
@pytest.mark.parametrize(("seconds", "second", "status"), [(5, "SIGTERM", 0), (600, "SIGINT", 130)])
def test_a_stuck_save_ends_at_the_deadline_or_on_ctrl_c(
    standin, tmp_path, monkeypatch, seconds, second, status
):
    stuck = [sys.executable, "-c", STUCK_SAVE, str(seconds)]
    monkeypatch.setattr(command, "command", lambda *args: [*stuck, *map(str, args)])
    with served("-m", standin(), "-c", 256, "--slot-save-path", tmp_path) as (url, process):
        httpx.get(f"{url}/health", timeout=30)
        process.terminate()
        next(line for line in process.stderr if "saving the cache" in line)
        process.send_signal(getattr(signal, second))
        assert process.wait(30) == status


def test_sigterm_saves_the_cache_of_a_request_under_way(standin, tmp_path):
    flags = ("-m", standin(), "-c", 65536, "-t", 1, "--slot-save-path", tmp_path)
    body = {"prompt": [7, 8, 9] * 400, "ignore_eos": True}
    with (
        served(*flags) as (url, process),
        httpx.stream("POST", f"{url}/completion", json=body | {"stream": True}, timeout=60) as busy,
    ):
        lines = busy.iter_lines()
        next(line for line in lines if line.startswith("data:"))
        process.terminate()
        assert process.wait(30) == 0
    with served(*flags) as (url, _):
        again = httpx.post(f"{url}/completion", json=body | {"n_predict": 1}, timeout=60)
        assert again.json()["timings"]["cache_n"] >= 1024


BROKEN_ENGINE = """
import sys, pintpot.cli, pintpot.engine.engine_core
pintpot.engine.engine_core.EngineCore.step = lambda self: 1 / 0
sys.exit(pintpot.cli.main(sys.argv[1:]))
"""


def test_a_server_whose_engine_died_exits_with_an_error(standin, monkeypatch):
    broken = [sys.executable, "-c", BROKEN_ENGINE]
    monkeypatch.setattr(command, "command", lambda *args: [*broken, *map(str, args)])
    with served("-m", standin(), "-c", 256) as (url, process):
        children = psutil.Process(process.pid).children()
        response = httpx.post(f"{url}/completion", json={"prompt": [1]}, timeout=60)
        assert (response.status_code, process.wait(30)) == (500, 1)
        assert "ZeroDivisionError" in process.stderr.read()
        assert [child.is_running() for child in children] == [False]  # the template's
