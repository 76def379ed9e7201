"""No chat template can hang the process or fill its memory. One that did would stop these tests."""

import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from http import HTTPMethod, HTTPStatus
from pathlib import Path

import numpy as np
import pytest

from pintpot.chat import ChatTemplate, Conversation, Tokenizer, subprocess_worker
from pintpot.chat.template import render_process, renderer
from pintpot.errors import ModelError, RequestError, UnavailableError
from pintpot.server.http.errors import ErrorInfo
from tests.support.model_files.vocabulary import byte_vocabulary
from tests.support.sample import sampled

BYTES = Tokenizer(byte_vocabulary(), 264)
ECHO = "{{ messages[0].content }}"
STOPPED = r"took over [\d.]+ seconds or 128 MiB of memory, and was stopped.*--chat-template-file"


@pytest.fixture
def processes(monkeypatch):
    """A renderer of the test's own, with tight limits, and the processes that it starts."""
    started, real = [], subprocess.Popen

    def start(*args, **options):
        started.append(real(*args, **options))
        return started[-1]

    monkeypatch.setattr(subprocess, "Popen", start)
    monkeypatch.setattr(renderer, "LIMITS", subprocess_worker.Limits(0.2, 128 << 20))
    monkeypatch.setattr(renderer, "shared", renderer.Renderer())
    return started


def saying(text, **variables):
    return Conversation([{"role": "user", "content": text}], (), variables)


def repeated(start, step):
    return (
        f"{{% set ns = namespace(a={start}, b={start}) %}}{{% for _ in range(99) %}}"
        f"{{% set ns.a = {step.replace('x', 'ns.a')} %}}"
        f"{{% set ns.b = {step.replace('x', 'ns.b')} %}}{{% endfor %}}"
    )


LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"
GREEDY = {
    "loops": (LOOPS.replace("BODY", ""), STOPPED),
    "branching macro": (
        "{% macro f(d) %}{% if d %}{{ f(d - 1) }}{{ f(d - 1) }}{% endif %}{% endmacro %}"
        "{{ f(60) }}",
        STOPPED,
    ),
    "endless macro": ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    "power": ("{{ 9 ** n }}", STOPPED),
    "one comparison": (repeated("[]", "[x, x]") + "{{ ns.a == ns.b }}", STOPPED),
    "repetition": ("{{ 'a' * n }}", STOPPED),
    "padding": ("{{ 'a' | center(n) }}", STOPPED),
    "doubling": (repeated("'a'", "x ~ x"), STOPPED),
    "output": (LOOPS.replace("BODY", "a" * 1000), r"wrote over 1,00\d,\d+ characters"),
    "complaint": ("{{ raise_exception('a' * (n // 10000)) }}", r"\(a{500}\)"),
}
QUICK = ("one comparison", "doubling", "output", "complaint")


@pytest.mark.parametrize("name", sampled(GREEDY, QUICK))
def test_a_greedy_template_fails_its_request_and_serves_the_next(processes, name):
    source, said = GREEDY[name]
    template = ChatTemplate(f"{{% if n %}}{source}{{% endif %}}{ECHO}", BYTES)
    with pytest.raises(RequestError, match=said):
        template.encode(saying("Hi", n=10**10))
    assert template.render(saying("Hi")) == "Hi"
    assert [each.returncode for each in processes].count(None) == 1  # no zombie


def test_constants_are_under_the_limits_too(processes):
    with pytest.raises(ModelError, match=STOPPED):
        ChatTemplate("{{ 9 ** (9 ** 99) }}", BYTES)


def test_memory_is_limited_apart_from_time(processes, monkeypatch):
    monkeypatch.setattr(renderer, "LIMITS", subprocess_worker.Limits(60, 128 << 20))
    template = ChatTemplate("{{ ('a' * n) | length }}", BYTES)
    assert template.render(saying("", n=10_000_000)) == "10000000"
    with pytest.raises(RequestError, match=STOPPED):
        template.render(saying("", n=1_000_000_000))


@pytest.mark.parametrize("tighter", [{"seconds": 0.1}, {"memory_bytes": 1 << 20}])
def test_where_the_kernel_enforces_nothing_the_parent_does(monkeypatch, tighter):
    process = subprocess_worker.SubprocessWorker(
        Path(render_process.__file__), ["jinja2", "markupsafe"], subprocess_worker.Limits(60)
    )
    monkeypatch.setattr(subprocess_worker, "_KERNEL_ENFORCES", False)
    assert process.call("{{ n }}", {"n": 1}) == ("1", "")
    process._limits = process._limits._replace(**tighter)  # which the child is not told
    assert process.call(GREEDY["loops"][0], {}) is None
    assert process._process.returncode == -signal.SIGKILL


def test_one_process_serves_all_templates_and_is_replaced_if_it_dies(processes):
    first, second = (ChatTemplate(f"{n}{ECHO}", BYTES) for n in (1, 2))
    (process,) = processes
    process.kill()
    process.wait()
    assert [each.render(saying("Hi")) for each in (first, second)] == ["1Hi", "2Hi"]
    processes[1].stdin.close()  # as when the parent is killed
    assert processes[1].wait(60) == 0


@pytest.mark.parametrize("deaths", [1, 99])
def test_a_process_that_is_killed_at_work_is_not_the_requests_fault(processes, monkeypatch, deaths):
    template, dump, left = ChatTemplate(ECHO, BYTES), subprocess_worker.marshal.dump, [deaths]

    def dump_and_kill(*arguments):
        if left[0]:
            left[0] -= 1
            processes[-1].kill()
        dump(*arguments)

    monkeypatch.setattr(subprocess_worker.marshal, "dump", dump_and_kill)
    if deaths == 1:
        assert template.render(saying("Hi")) == "Hi"
    else:
        with pytest.raises(UnavailableError, match="killed") as raised:
            template.render(saying("Hi"))
        assert ErrorInfo.of(raised.value).status == 503


def test_threads_get_their_own_text_whole():
    template = ChatTemplate(ECHO, BYTES)
    texts = [f"{n}\r\n\0é\u2028\U0001f600" * 5**n for n in range(9)] * 2
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(template.render, map(saying, texts))) == texts


def test_values_from_python():
    template = ChatTemplate("{{ day }} {{ values | tojson }}", BYTES)
    values = np.int64(1), np.False_, np.float64(0.5), HTTPMethod.GET, HTTPStatus.OK, {"a"}
    text = template.render(saying("", day=date(2020, 1, 2), values=values))
    assert text == '2020-01-02 [1, false, 0.5, "GET", 200, ["a"]]'


@pytest.mark.parametrize("python", ["", "/nonexistent", shutil.which("true")])
def test_with_no_process_it_warns_and_goes_on(processes, monkeypatch, python):
    monkeypatch.setattr(sys, "executable", python)
    with pytest.warns(UserWarning, match="no limit on its time"):
        assert ChatTemplate(ECHO, BYTES).render(saying("Hi")) == "Hi"


FORKING = """
import os
from pintpot.chat.template.renderer import shared

shared.check("{{ n }}")
shared._lock.acquire()  # as by another thread
if forked := os.fork():
    shared._lock.release()
assert all(shared.render("{{ n }}", {"n": forked + n}) == str(forked + n) for n in range(200))
if forked:
    assert os.waitpid(forked, 0)[1] == 0 and shared._worker.alive
"""


@pytest.mark.skipif(sys.platform == "win32", reason="forks")
@pytest.mark.full
def test_a_fork_does_not_share_the_process():
    subprocess.run([sys.executable, "-c", FORKING], check=True, timeout=60)
