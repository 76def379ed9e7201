import json

import pytest

from pintpot.server.dialects.common import fields
from tests.server.samples import own_server
from tests.support.scripted import CONTEXT


def complete(http, **body):
    return http.post("/completion", json={"prompt": "Hi"} | body).raise_for_status().json()


def test_completion(http, model):
    model.say("é!")
    reply = complete(http, return_tokens=True, n_probs=3, cache_prompt=False)
    assert (reply["content"], reply["stop"], reply["stop_type"]) == ("é!", True, "eos")
    assert reply["tokens"] == [*model.tokenizer.encode("é!"), model.end]
    assert (reply["tokens_predicted"], reply["tokens_evaluated"]) == (4, 2)
    probabilities = reply["completion_probabilities"]
    assert [entry["id"] for entry in probabilities] == reply["tokens"]
    assert (probabilities[0]["bytes"], len(probabilities[0]["top_logprobs"])) == ([0xC3], 3)


def test_streamed_tokens_each_get_an_event(http, model):
    model.say("éE")
    response = http.post("/completion", json={"prompt": [1], "stream": True, "stop": ["END"]})
    lines = [line for line in response.text.splitlines() if line.startswith("data: ")]
    *events, last = (json.loads(line.removeprefix("data: ")) for line in lines)
    assert [t for event in events for t in event["tokens"]] == model.tokenizer.encode(
        "éE<|im_end|>"
    )
    assert [event["content"] for event in events] == ["", "é", "", "", "E"]
    assert not any(event["stop"] for event in events)
    assert (last["stop"], last["tokens"], last["timings"]["predicted_n"]) == (True, [], 4)


def test_timings_count_only_what_was_read(http, model):
    prompt = "z" * 200
    assert complete(http, prompt=prompt, n_predict=0)["tokens_predicted"] == 0
    warm = complete(http, prompt=prompt + "tail")["timings"]
    assert (warm["cache_n"], warm["prompt_n"]) == (200, 4)
    model.say("abcde", step_seconds=0.02)
    cold = complete(http, prompt=prompt, cache_prompt=False)["timings"]
    assert (cold["cache_n"], cold["prompt_n"], cold["predicted_n"]) == (0, 200, 6)
    assert cold["prompt_ms"] >= 20 and 0 < cold["predicted_per_second"] <= 50


def test_stopping_word(http, model):
    model.say("ab.cd")
    reply = complete(http, stop=["."])
    assert (reply["content"], reply["stop_type"], reply["stopping_word"]) == ("ab", "word", ".")
    assert reply["tokens_predicted"] == 3


def test_ignore_eos_bans_the_end_tokens(http, model):
    reply = complete(http, ignore_eos=True, n_predict=5, return_tokens=True)
    assert (len(reply["tokens"]), reply["stop_type"]) == (5, "limit")
    assert model.end not in reply["tokens"]


@pytest.mark.parametrize("bias", [{"64": 100}, [[64, 100]], [["a", 100]], [["b", False], [64, 30]]])
def test_logit_bias(http, model, bias):
    model.say("b")
    assert complete(http, logit_bias=bias, n_predict=1)["content"] == "a"


@pytest.mark.parametrize("bias", [{"65": 0}, [[65, 0.0]], [["b", -0.0]]])
def test_a_bias_of_zero_is_no_ban(http, model, bias):
    model.say("b")
    assert complete(http, logit_bias=bias, n_predict=1)["content"] == "b"


def test_digits_in_a_list_of_biases_are_text(http, model):
    assert complete(http, logit_bias=[["7", 100]], n_predict=1)["content"] == "7"


def test_other_servers_spellings(http, model):
    settings = complete(http, repetition_penalty=1.25, n_predict=-2)["generation_settings"]
    assert (settings["repeat_penalty"], settings["n_predict"]) == (1.25, -1)


def test_log_probabilities_are_bounded_by_the_answers_length(http, model, monkeypatch):
    monkeypatch.setattr(fields, "MAX_LOGPROBS", 1000)
    response = http.post("/completion", json={"prompt": "Hi", "n_probs": 100})
    assert (response.status_code, "max_tokens to 10 or" in response.text) == (400, True)
    complete(http, n_probs=100, max_tokens=10)
    complete(http, n_probs=20)


def test_tokenize_and_back(http):
    def tokenize(**body):
        return http.post("/tokenize", json=body).json()["tokens"]

    text = "é<|im_end|>"
    assert (len(tokenize(content=text)), len(tokenize(content=text, parse_special=False))) == (
        3,
        12,
    )
    pieces = [token["piece"] for token in tokenize(content=text, with_pieces=True)]
    assert pieces == [[0xC3], [0xA9], "<|im_end|>"]
    assert (
        http.post("/detokenize", json={"tokens": tokenize(content=text)}).json()["content"] == text
    )


def test_health_and_props(http):
    assert http.get("/health").json() == {"status": "ok"}
    assert http.head("/health").status_code == 200
    assert http.get("/props").json()["default_generation_settings"]["n_ctx"] == CONTEXT


def test_a_batch_gives_a_list(http, model):
    model.respond(str.upper)
    replies = complete(http, prompt=["ab", "cd"])
    assert [(reply["index"], reply["content"]) for reply in replies] == [(0, "AB"), (1, "CD")]


def test_a_grammar_and_a_schema(http, model):
    assert complete(http, grammar='root ::= "yes"')["content"] == "yes"
    assert json.loads(complete(http, json_schema={"const": 7})["content"]) == 7


def test_a_context_shift_is_reported():
    with own_server({"context_shift": True}) as (http, _):
        assert complete(http, prompt="x" * 2 * CONTEXT)["truncated"] is True
        assert complete(http)["truncated"] is False
