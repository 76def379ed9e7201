"""Sixteen clients on a real server and a tiny hybrid model, with hang-ups and bad requests."""

import json
import random
import socket
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.server.samples import CHAT, MESSAGES, RESPONSES, ROUTES, SCHEMA, wait_until
from tests.support.command import served

CLIENTS = 16
CONTEXT = 4096  # for all of them, so that the cache must evict
ALLOWED_GROWTH_MIB = 16

ENDINGS = {
    CHAT: "data: [DONE]",
    "/v1/completions": "data: [DONE]",
    MESSAGES: "event: message_stop",
    RESPONSES: '"total_tokens"',
    "/completion": '"stop":true',
}
BAD = [
    *((path, text) for path in ROUTES for text in ('{"messages": [', "{}", "[" * 500)),
    (CHAT, '{"messages": []}'),
    (CHAT, '{"messages": "Hi"}'),
    (CHAT, '{"messages": [{"role": "user", "content": "Hi"}], "tools": [{"function": {}}]}'),
    (MESSAGES, '{"messages": [{"role": "user", "content": 7}]}'),
    (MESSAGES, '{"messages": [{"role": "user", "content": "Hi"}], "tools": [{}]}'),
    (RESPONSES, '{"input": "Hi", "tools": [{"type": "function"}]}'),
    (RESPONSES, '{"input": "Hi", "max_output_tokens": "many"}'),
    ("/completion", '{"prompt": [1, 99999999]}'),
    ("/v1/completions", '{"prompt": [-5]}'),
    ("/completion", json.dumps({"prompt": [1] * CONTEXT})),
]


class Client:
    """Grows and edits a conversation of its own, under a system prompt that all share."""

    def __init__(self, http, seed):
        self.http = http
        self.random = random.Random(seed)
        self.turns = []

    def run(self, deadline):
        done = Counter()
        acts = [self.good, self.good, self.bad, self.hang_up]
        while time.monotonic() < deadline or not done:
            for act in self.random.sample(acts, len(acts)):
                act()
                done[act.__name__] += 1
        return done

    def request(self, limit):
        pick = self.random
        if len(self.turns) > 8 or pick.random() < 0.2:
            del self.turns[pick.randint(0, len(self.turns) // 2) :]
        self.turns.append({"role": "user", "content": pick.randbytes(pick.randint(1, 30)).hex()})
        turns = [{"role": "system", "content": "You are one of many. " * 5}, *self.turns]
        path = pick.choice(ROUTES)
        body = {"messages": turns, "input": turns, "prompt": json.dumps(turns), "max_tokens": limit}
        body["stream"] = pick.random() < 0.5
        if path == CHAT and pick.random() < 0.3:
            body |= {"n": 2, "logprobs": True}
        if path in (CHAT, RESPONSES) and pick.random() < 0.3:
            tool = {"type": "function", "name": "read", "parameters": SCHEMA}
            body |= {"tools": [tool], "tool_choice": pick.choice(["auto", "required"])}
        return path, body

    def good(self):
        path, body = self.request(self.random.randint(1, 24))
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        if body["stream"]:
            assert ENDINGS[path] in response.text.rstrip().rpartition("\n\n")[2], response.text
        else:
            assert 0 < response.json()["timings"]["predicted_n"] <= body["max_tokens"]

    def bad(self):
        path, text = self.random.choice(BAD)
        response = self.http.post(path, content=text)
        assert response.status_code == 400, (path, text[:100], response.text)

    def hang_up(self):
        """In the middle of the body, the queue, the prompt or the answer."""
        path, body = self.request(-1)
        data = json.dumps(body | {"ignore_eos": True}).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
        with socket.create_connection(("127.0.0.1", self.http.base_url.port)) as connection:
            connection.sendall(head.encode() + data[: self.random.choice([20, None, None])])
            time.sleep(self.random.random() * 0.3)


@pytest.mark.parametrize("seconds", [2, pytest.param(600, marks=pytest.mark.full)])
def test_soak(standin, seconds):
    with (
        ThreadPoolExecutor(CLIENTS + 1) as pool,
        served("-m", standin(), "-c", CONTEXT, "-t", 1, "--cache-ram", 16) as (url, process),
        httpx.Client(base_url=url, trust_env=False, timeout=300) as http,
    ):
        log = pool.submit(process.stderr.read)
        server, deadline = psutil.Process(process.pid), time.monotonic() + seconds
        runs = [pool.submit(Client(http, seed).run, deadline) for seed in range(CLIENTS)]
        resident_mib = []
        while time.monotonic() < deadline:
            resident_mib.append(server.memory_info().rss / 2**20)
            time.sleep(seconds / 100)
        done = sum((run.result() for run in runs), Counter())

        wait_until(lambda: not any(http.get("/props").json()["requests"].values()))
        assert http.get("/props").json()["cache"]["active_pages"] == 0
        # With pages lost, the whole window would no longer fit.
        whole = http.post("/completion", json={"prompt": [2] * (CONTEXT - 1)}).json()
        assert whole["tokens_predicted"] == 1
        totals, cpu = http.get("/props").json()["totals"], server.cpu_times()
        process.terminate()
        assert (process.wait(30), "Traceback" in log.result()) == (0, False), log.result()[-2000:]

    fifth = max(len(resident_mib) // 5, 1)
    early = statistics.median(resident_mib[fifth : 2 * fifth])
    late = statistics.median(resident_mib[-fifth:])
    print(f"{dict(done)}; {totals}; {cpu.user + cpu.system:.0f} CPU-seconds")
    print(f"resident MiB: {early:.1f} in the second fifth, {late:.1f} in the last")
    if seconds > 60:  # before that, arenas are still being touched for the first time
        assert late - early < ALLOWED_GROWTH_MIB
