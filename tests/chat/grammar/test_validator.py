"""No grammar or schema can hang or crash the process. One that did would stop these tests."""

import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pintpot.chat import parse_output
from pintpot.chat.grammar import validator
from pintpot.chat.guided.compiler import GrammarCompiler
from pintpot.errors import RequestError
from tests.chat.grammar.test_grammars import BYTES, accepts, calls_to
from tests.support.scripted import call_text
from tests.support.tools import INTEGER, tool


def chain(links, suffix):
    rules = "".join(f"A{i}:A{i + 1}{suffix}\n" for i in range(links))
    return f'start: A0\n{rules}A{links}:"a"'


@pytest.fixture
def compiler():
    return GrammarCompiler(BYTES)


@pytest.fixture
def processes(monkeypatch):
    started, real = [], subprocess.Popen

    def start(*args, **options):
        started.append(real(*args, **options))
        return started[-1]

    monkeypatch.setattr(subprocess, "Popen", start)
    return started


@pytest.mark.parametrize(("links", "suffix"), [(14_000, '|""'), (14_000, "+"), (1600, "+")])
def test_a_grammar_too_deep_is_refused_and_the_next_is_served(compiler, processes, links, suffix):
    with pytest.raises(RequestError, match="nests too deeply"):
        compiler.from_source(chain(links, suffix))
    assert accepts(compiler.from_source(chain(10, suffix)), "a")
    assert [process.returncode is None for process in processes] == [False, False]


def test_a_slow_grammar_is_stopped(compiler, processes, monkeypatch):
    monkeypatch.setattr(validator, "COMPILE_SECONDS", 0.01)
    words = " | ".join(f'"w{i}"' for i in range(20_000))
    with pytest.raises(RequestError, match="seconds"):
        compiler.from_source(f"root ::= {words}")
    assert processes[0].returncode == -signal.SIGPROF


def test_out_of_time_only_the_form_of_calls_is_enforced(compiler, monkeypatch, caplog):
    monkeypatch.setattr(validator, "REQUEST_SECONDS", -1)
    constraint = calls_to(compiler, tool("f", {"n": INTEGER}))
    texts = (call_text("f", n="x"), call_text("g"), "Words")
    assert [accepts(constraint, text) for text in texts] == [True, False, False]
    assert "too hard" in caplog.text


def test_the_same_tools_are_validated_once(compiler, processes, monkeypatch):
    monkeypatch.setattr(validator, "_LIGHT_SECONDS", 0)  # no process is kept
    for _ in range(3):
        calls_to(compiler, tool("f", {"n": INTEGER}), tool("g", {"n": {"type": "boolean"}}))
    assert len(processes) == 1


def test_one_idle_process_serves_many_schemas_and_is_replaced_if_it_dies(compiler, processes):
    for value in range(3):
        assert accepts(compiler.json({"const": value}), str(value))
    (first,) = processes
    first.kill()
    first.wait()
    assert not accepts(compiler.json(INTEGER), "Words")


def test_with_no_process_a_schema_gives_way_until_there_is_one(compiler, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", "/nonexistent")
        assert accepts(compiler.json(INTEGER), "Words")
    assert "no process could be started" in caplog.text
    assert not accepts(compiler.json(INTEGER), "Words")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_little_address_space_is_needed(compiler):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + (512 << 20), before[1]))
    try:
        assert not accepts(compiler.json(INTEGER), "Words")
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.parametrize("ways", [2, 30_000])
def test_references_that_multiply_do_not_hold_up_the_parser(ways):
    members = {f"p{i}": INTEGER for i in range(2000)}
    offered = tool("f", members, anyOf=[{"$ref": "#"}] * ways)
    assert parse_output(call_text("f", p1=1), [offered]).calls[0].arguments == {"p1": 1}
