"""One small request for each generating route, one tool, and ways to read a stream."""

import json
import time
from contextlib import closing, contextmanager

import httpx

from tests.support.scripted import call_text, scripted_runtime, serving

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
ROUTES = (CHAT, MESSAGES, RESPONSES, "/v1/completions", "/completion")
USER = [{"role": "user", "content": "Hi"}]
HI = {"messages": USER, "input": "Hi", "prompt": "Hi"}  # each route ignores the others' fields

SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "lines": {"type": "integer"}},
    "required": ["path"],
}
ARGUMENTS = [{"path": '007 "é"\n', "lines": 7}, {"path": "b"}]
CALLS = "\n".join(call_text("read", **arguments) for arguments in ARGUMENTS)
TURN = f"Hmm.\n</think>\n\nI'll look.\n\n{CALLS}"
# A schema that leaves the model no choice shows that it is enforced.
ONLY_ANSWER = {"x": 7}
NARROW_SCHEMA = {
    "type": "object",
    "properties": {"x": {"const": 7}},
    "required": ["x"],
    "additionalProperties": False,
}


def events(response):
    """Those of a stream that hold JSON, each checked against its name."""
    found = []
    for block in response.text.split("\n\n"):
        fields = dict(line.split(": ", 1) for line in block.split("\n") if line)
        if fields.get("data", "[DONE]") != "[DONE]":
            found.append(json.loads(fields["data"]))
            assert fields.get("event") == found[-1].get("type")
    return found


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


@contextmanager
def own_server(settings=None, **options):
    """A client of a server with these settings and options, and its scripted model."""
    runtime, backend = scripted_runtime(settings=settings)
    with (
        closing(runtime),
        serving(runtime, 0.1, **options) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=30) as http,
    ):
        yield http, backend
