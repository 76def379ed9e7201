"""Requests that have broken other servers, against a real model with random weights.

Each case in request_cases.jsonl names its source. Their expected values are model-labelled.
"""

import functools
import json
import operator
import re
from contextlib import ExitStack, closing
from pathlib import Path

import httpx
import pytest

from pintpot.options import Options
from pintpot.runtime import start
from tests.support.scripted import serving
from tools import vision_standin
from tools.standin import TEMPLATE

with Path(__file__).with_name("request_cases.jsonl").open(encoding="utf-8") as file:
    CASES = [json.loads(line) for line in file]
CHECKS = {
    "==": operator.eq,
    "<=": operator.le,
    ">": operator.gt,
    "in": lambda found, wanted: found in wanted,
    "matches": lambda found, wanted: re.fullmatch(wanted, found, re.DOTALL),
}


@pytest.fixture(scope="module")
def server_with(standin, tmp_path_factory):
    @functools.cache
    def serve(template, has_vision):
        folder = tmp_path_factory.mktemp("cases")
        (folder / "own.jinja").write_text(template)
        encoder = (
            str(vision_standin.write_mmproj(folder / "mmproj.gguf", "tiny", out_hidden_size=256))
            if has_vision
            else None
        )
        settings = Options.of(
            str(standin("tiny", "F32")),
            ctx_size=8192,
            threads=1,
            device="cpu",
            mmproj=encoder,
            chat_template_file=str(folder / "own.jinja"),
        )
        url = stack.enter_context(serving(stack.enter_context(closing(start(settings, {}))), 5))
        return stack.enter_context(httpx.Client(base_url=url, trust_env=False, timeout=120))

    with ExitStack() as stack:
        yield serve


def pick(value, path):
    for key in path.split("."):
        value = value[int(key) if isinstance(value, list) else key]
    return value


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_each_case(server_with, case):
    template = next(iter(case.get("files", {}).values()), TEMPLATE)
    http, results = server_with(template, "--mmproj" in case.get("serve", ())), []

    def token_id(spelt):
        return str(http.post("/tokenize", json={"content": spelt[1]}).json()["tokens"][0])

    for step in case["steps"]:
        body = re.sub(r'"\{id:(.+?)\}"', token_id, json.dumps(step["body"]))
        response = http.post(step["post"], content=body)
        results.append({"status": response.status_code, "body": response.json()})
        for path, check, wanted in step["expect"]:
            if isinstance(wanted, dict):
                wanted = pick(results[wanted["step"]], wanted["path"])
            assert CHECKS[check](pick(results[-1], path), wanted), results[-1]


def scored(http, prompt, **more):
    body = {"prompt": prompt, "echo": True, "logprobs": 2, "temperature": 0, **more}
    return http.post("/v1/completions", json=body)


def test_a_prompts_scores_are_those_that_its_tokens_had_when_generated(server_with):
    http, start = server_with(TEMPLATE, False), [5, 6, 7]
    body = {"prompt": start, "n_predict": 90, "n_probs": 1, "seed": 1, "ignore_eos": True}
    made = http.post("/completion", json=body).json()["completion_probabilities"]
    for _ in range(2):  # the second time, all of it is in the cache
        answer = scored(http, start + [each["id"] for each in made], max_tokens=0).json()
        found = answer["choices"][0]["logprobs"]
        assert found["token_logprobs"][0] is found["top_logprobs"][0] is None
        assert found["token_logprobs"][3:] == pytest.approx([e["logprob"] for e in made], abs=0.01)


def test_an_echo_streams_as_it_comes_whole(server_with):
    http = server_with(TEMPLATE, False)
    whole = scored(http, "the tide is out", max_tokens=3).json()["choices"][0]
    lines = scored(http, "the tide is out", max_tokens=3, stream=True).text.split("\n\n")
    chunks = [json.loads(line[6:])["choices"][0] for line in lines if line.startswith("data: {")]
    assert "".join(chunk["text"] for chunk in chunks) == whole["text"]
    for name, values in whole["logprobs"].items():
        assert [v for c in chunks if c["logprobs"] for v in c["logprobs"][name]] == values
    assert whole["logprobs"]["text_offset"][1] == len(whole["logprobs"]["tokens"][0])
    plain = http.post("/v1/completions", json={"prompt": "a b", "echo": True, "max_tokens": 0})
    assert plain.json()["choices"][0]["text"] == "a b"
