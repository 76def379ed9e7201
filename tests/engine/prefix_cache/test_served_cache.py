"""The cache as clients meet it: a real server, the real template, and real signals."""

import random
import resource
import signal
from contextlib import contextmanager

import httpx
import pytest

from tests.support.command import served

TOOLS = [{"name": "read", "description": "Read a file.", "input_schema": {"type": "object"}}]


def words(seed, count):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("etaoin", k=3)) for _ in range(count))


def said(role, text):
    return {"role": role, "content": text}


@pytest.fixture
def serve(standin, tmp_path):
    @contextmanager
    def start(template=""):
        flags = "-c", 8192, "-t", 1, "--cache-ram", 64, "--slot-save-path", tmp_path
        with (
            served("-m", standin("tiny", "q8_0", template=template), *flags) as (url, process),
            httpx.Client(base_url=url, timeout=300) as client,
        ):
            yield client, process

    return start


def chat(client, messages, **fields):
    """The prompt's length, how much of it was reused, and the next token's log-probabilities."""
    fields |= {"max_tokens": 1, "temperature": 0, "logprobs": True, "top_logprobs": 5}
    fields["chat_template_kwargs"] = {"enable_thinking": False}
    response = client.post("/v1/chat/completions", json={"messages": messages, **fields})
    reply = response.raise_for_status().json()
    usage, [first] = reply["usage"], reply["choices"][0]["logprobs"]["content"]
    return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"], first


def stop(process):
    process.send_signal(signal.SIGTERM)
    assert process.wait(30) == 0
    log = process.stderr.read()
    assert "Traceback" not in log
    return log


def test_sigterm_saves_and_no_mishap_changes_an_answer(serve, tmp_path):
    opening = [said("system", words(0, 100)), said("user", words(1, 30))]
    later = [opening[0], said("user", words(2, 30)), said("assistant", "No."), opening[1]]
    with serve() as (client, process):
        _, _, expected = chat(client, later)
        length, _, _ = chat(client, opening)
        assert "it differs from the cache at token" in stop(process)

    with serve() as (client, process):
        assert chat(client, opening)[1] == length - 1
        process.kill()

    for path in tmp_path.glob("*/*.snapshot"):
        data = path.read_bytes()
        path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with serve() as (client, process):
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (4096, 4096))  # as on a full disk
        assert chat(client, later)[1:] == (0, expected)
        log = stop(process)
    assert "fail their checksum" in log and "cannot write" in log
    assert not list(tmp_path.glob("*/*.unfinished"))


@pytest.mark.full
def test_clients_that_rewrite_their_last_message_read_only_that_again(serve, qwen_template):
    """A reminder that moves, or retrieved text that goes; a title comes between the turns."""
    history, before = [said("system", words(0, 600))], 0
    with serve(qwen_template) as (client, _):
        for turn in range(1, 4):
            question = words(turn, 60)
            asked = [*history, said("user", f"{words(10 + turn, 80)}\n{question}")]
            _, cached, warm = chat(client, asked)
            assert cached >= before - 32
            assert chat(client, asked, cache_prompt=False)[1:] == (0, warm)
            last = [said("user", asked[-1]["content"])]
            before = chat(client, asked)[0] - chat(client, last)[0]
            history += [said("user", question), said("assistant", words(20 + turn, 40))]


@pytest.mark.full
def test_claude_codes_header_and_reminders_cost_nothing(serve, qwen_template):
    messages, before = [said("user", words(1, 100))], 0
    with serve(qwen_template) as (client, _):
        for turn in range(4):
            header = f"x-anthropic-billing-header: cc_version=2.1.0; cch={turn:05x};"
            system = [{"type": "text", "text": text} for text in (header, words(0, 500))]
            asked = {"system": system, "tools": TOOLS, "messages": messages, "max_tokens": 4}
            usage = client.post("/v1/messages", json=asked).raise_for_status().json()["usage"]
            assert usage["cache_read_input_tokens"] >= before - 8
            before = usage["input_tokens"] + usage["cache_read_input_tokens"]
            call = {"type": "tool_use", "id": f"call{turn}", "name": "read", "input": {}}
            result = {"type": "tool_result", "tool_use_id": call["id"], "content": words(turn, 50)}
            reminder = said("system", f"<system-reminder>{words(turn, 10)}</system-reminder>")
            messages += [said("assistant", [call]), said("user", [result]), reminder]
