"""No wait is silent, and each request leaves one line in the log."""

import json
import logging
import os
import re
import signal
import sys
import time
from contextlib import closing

import httpx
import pytest

from pintpot.engine.progress import Meter
from pintpot.engine.stats import Totals
from pintpot.server import progress
from pintpot.server.http.log import STATUS, logging_to_stderr
from tests.support.command import served
from tests.support.scripted import scripted_runtime, serving
from tests.support.stores import store_variables

PROMPT = "x" * 1900


def test_a_long_prompt_shows_in_the_stream_the_slots_and_the_log(monkeypatch, caplog):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    caplog.set_level(logging.INFO, "pintpot")
    runtime, backend = scripted_runtime(settings={"ubatch_size": 256})
    backend.say("Yes", step_seconds=0.2)
    body = {"prompt": PROMPT, "stream": True, "return_progress": True}
    seen, slots = [], []
    with (
        closing(runtime),
        serving(runtime, 5) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=30) as http,
        http.stream("POST", "/completion", json=body) as response,
    ):
        for line in filter(None, response.iter_lines()):
            if found := json.loads(line.removeprefix("data:")).get("prompt_progress"):
                seen.append(found)
                slots += [each for each in http.get("/slots").json() if each["is_processing"]]
    counts = [each["processed"] for each in seen]
    assert len(counts) > 2 and counts == sorted(set(counts)) and counts[-1] == len(PROMPT)
    assert any(each["time_left_ms"] for each in seen) and seen[-1]["time_left_ms"] == 0
    assert any(0 < each["prompt_progress"]["processed"] < len(PROMPT) for each in slots)
    assert re.search(r"reading the prompt: [\d,]+ of 1,900 new tokens .* left", caplog.text)
    (line,) = [each for each in caplog.messages if each.startswith("prompt of")]
    assert re.fullmatch(
        r"prompt of 1900 tokens: 0 reused; no cached prompt starts as it does; "
        r"read 1900 at [\d.]+ tokens/s; wrote 4 at [\d.]+ tokens/s",
        line,
    )


def test_time_left_follows_the_speed_so_far(monkeypatch):
    class Read:
        prompt_length = length = 2000
        admitted_at, cached_tokens, computed = 100.0, 1000, 1500

    monkeypatch.setattr(time, "perf_counter", lambda: 110.0)
    assert Meter(Read, Totals()).read().seconds_left is None
    meter = Meter(Read, Totals(), predicted_rate=10)
    assert 40 < meter.read().seconds_left < 100
    meter.note_step()
    assert 10 < meter.read().seconds_left < 12  # later tokens cost a little more


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_status_is_replaced_on_a_terminal_and_rare_in_a_file(capfd, monkeypatch, is_terminal):
    monkeypatch.setattr(os, "isatty", lambda _: is_terminal)
    log = logging.getLogger("pintpot")
    level = log.level
    with logging_to_stderr(False):
        for text in ("first", "second", ""):
            log.info("%s", text, extra=STATUS)
        log.info("done")
    log.setLevel(level)
    said = re.sub(r"\d\d:\d\d:\d\d ", "", capfd.readouterr().err)
    assert re.sub(r"\r +\r", "|", said) == (
        "first|second|done\n" if is_terminal else "first\ndone\n"
    )


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such signals")
@pytest.mark.full
def test_sigint_in_the_background_is_no_fault(tmp_path):
    def as_a_shell_does():
        signal.signal(signal.SIGINT, signal.SIG_IGN)

    env = os.environ | store_variables(tmp_path)
    with served(env=env, preexec_fn=as_a_shell_does) as (url, process):
        assert httpx.get(f"{url}/v1/models", trust_env=False).json()["data"] == []
        process.send_signal(signal.SIGINT)
        assert (process.wait(30), process.stderr.read()) == (0, "")
    assert "pintpot pull" in process.said
