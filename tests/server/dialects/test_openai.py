import openai
import pytest

from tests.support.scripted import CONTEXT

# The client calls /v1/completions deprecated; code editors still use it.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

ASK = {"model": "any name", "messages": [{"role": "user", "content": "Hi"}]}
THOUGHT = "Hmm.\n</think>\n\nCafé 😀"


def test_chat(client, model):
    model.say(THOUGHT)
    reply = client.chat.completions.create(**ASK, extra_body={"unheard_of": 1, "stop": None})
    choice = reply.choices[0]
    assert (choice.message.reasoning_content, choice.message.content) == ("Hmm.", "Café 😀")
    assert (choice.finish_reason, reply.model, reply.object) == (
        "stop",
        "scripted",
        "chat.completion",
    )
    assert reply.usage.completion_tokens == len(model.tokenizer.encode(THOUGHT)) + 1
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens


def test_chat_streamed(client, model):
    client.chat.completions.create(**ASK)
    model.say(THOUGHT)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(**ASK, **options)
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert deltas[0].role == "assistant"
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "Hmm."
    assert [delta.content for delta in deltas if delta.content] == list("Café 😀")
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "stop"]
    assert last.choices == []
    assert last.usage.prompt_tokens_details.cached_tokens == last.usage.prompt_tokens - 1


@pytest.mark.parametrize(
    "switch", [{"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}]
)
def test_thinking_off(client, model, switch):
    model.say("Yes")
    assert (
        client.chat.completions.create(**ASK, extra_body=switch).choices[0].message.content == "Yes"
    )


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
def test_token_limit(client, model, name):
    model.say(THOUGHT)
    choice = client.chat.completions.create(**ASK, **{name: 2}).choices[0]
    assert (choice.message.reasoning_content, choice.finish_reason) == ("Hm", "length")


def test_logprobs(client, model):
    model.say("ab")
    reply = client.chat.completions.create(**ASK, logprobs=True, top_logprobs=2, max_tokens=2)
    entries = reply.choices[0].logprobs.content
    assert [(entry.token, entry.bytes) for entry in entries] == [("a", [97]), ("b", [98])]
    assert entries[0].logprob == entries[0].top_logprobs[1].logprob == pytest.approx(-1.3133, 1e-4)

    model.say("ab")
    reply = client.completions.create(model="", prompt="x", logprobs=0, max_tokens=2)
    assert reply.choices[0].logprobs.token_logprobs == pytest.approx([-1.3133] * 2, 1e-4)


@pytest.mark.parametrize("prompt", ["Hi", ["Hi"], [1, 2], [[1, 2]]])
def test_completions(client, model, prompt):
    model.say("a</think>b")
    reply = client.completions.create(model="", prompt=prompt)
    assert (reply.choices[0].text, reply.usage.prompt_tokens) == ("a</think>b", 2)


def test_a_stop_string_never_leaks_and_ends_the_work(client, model):
    model.say("one EN END" + "x" * 500)
    chunks = list(client.completions.create(model="", prompt="x", stop="END", stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == "one EN "
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert model.steps < 500


@pytest.mark.parametrize("stream", [False, True])
def test_context_overflow(client, stream):
    messages = [{"role": "user", "content": "x" * CONTEXT}]
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model="", messages=messages, stream=stream)
    assert caught.value.code == "context_length_exceeded"
    assert f"maximum context length is {CONTEXT} tokens" in caught.value.message


def test_a_limit_past_the_context_is_lowered(client, model):
    model.say("abcdef")
    reply = client.completions.create(model="", prompt="x" * (CONTEXT - 3), max_tokens=10**6)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("abc", "length")


def test_models(client):
    assert [(m.id, m.max_model_len) for m in client.models.list()] == [("scripted", CONTEXT)]
    assert client.models.retrieve("any/name").id == "scripted"


def test_top_logprobs_alone_asks_for_logprobs(client, model):
    reply = client.chat.completions.create(**ASK, top_logprobs=2)
    assert len(reply.choices[0].logprobs.content[0].top_logprobs) == 2


def test_a_batch_of_prompts(client, model):
    model.respond(str.upper)
    reply = client.completions.create(model="", prompt=["ab", "cde"], n=2)
    assert [choice.text for choice in reply.choices] == ["AB", "AB", "CDE", "CDE"]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 14)
