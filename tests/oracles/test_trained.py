"""Each family's trained model against transformers: logits, tokens and prompts, on real text."""

import functools
import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import openai
import pytest

from pintpot.chat import ChatTemplate, Conversation, Tokenizer
from pintpot.errors import ModelError
from pintpot.loader import open_checkpoint, resolve_model
from pintpot.loader.demo import DEMO_REPO
from pintpot.loader.resolve import read_headers
from pintpot.options import Options
from pintpot.runtime import start
from tests.oracles.drive import log_probs, log_softmax
from tests.oracles.required import import_oracle, missing
from tests.support.scripted import serving
from tests.support.tools import STRING, tool

torch = import_oracle("torch")
transformers = import_oracle("transformers")

GRANITE, SMOLLM3 = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"
both = pytest.mark.parametrize("name", [GRANITE, SMOLLM3])
PAGE = Path(__file__).with_name("page.txt").read_text(encoding="utf-8")
AWKWARD = "x =    1234567\n\t2 é e\u0301 你好 👋🏽 DON'T it's\r\n\r\n   \n  3.14 ١٢٣ \u00a0end  "
SHORT = [8, 8, 5, 1, 1, 1]
READ = tool("read_file", {"path": STRING})
HELLO = {"role": "user", "content": "Hello, é <b>"}


def downloaded(find, name):
    try:
        return find(name)
    except ModelError as error:
        missing(f"needs {name}: {error}")


@functools.cache
def text_layer(name):
    """Ours and theirs. Neither needs the weights."""
    checkpoint = downloaded(read_headers, name)
    tokenizer = Tokenizer(checkpoint.vocabulary, len(checkpoint.vocabulary.tokens))
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    return tokenizer, ChatTemplate(checkpoint.chat_template, tokenizer), theirs


@both
def test_tokens_match(name):
    ours, _, theirs = text_layer(name)
    for text in (PAGE, AWKWARD, Path(json.decoder.__file__).read_text()):
        tokens = ours.with_start(ours.encode(text))
        assert tokens == theirs.encode(text)
        assert ours.decode(tokens) == text


@both
@pytest.mark.parametrize("tools", [None, [READ]])
@pytest.mark.parametrize("variables", [{}, {"enable_thinking": False}])
def test_prompts_match(name, tools, variables):
    _, ours, theirs = text_layer(name)
    system, answer = (
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": "Hi"},
    )
    for messages in ([HELLO], [system, HELLO, answer, {"role": "tool", "content": "42"}, HELLO]):
        expected = theirs.apply_chat_template(
            messages, tools, add_generation_prompt=True, return_dict=False, **variables
        )
        assert (
            ours.encode(Conversation(messages, tools or (), variables)).tokens.tolist() == expected
        )


class HalfCache(transformers.DynamicCache):
    """Keys and values as float16 holds them, as ours are."""

    def update(self, keys, values, *more, **options):
        return super().update(keys.half().float(), values.half().float(), *more, **options)


@functools.cache
def errors(name):
    """From transformers in float32: the median KL divergence of our logits, and of its own with
    our cache; and the ratio of the perplexities. A near tie in a router would swamp a mean."""
    folder = downloaded(resolve_model, name)
    tokens = np.array(transformers.AutoTokenizer.from_pretrained(folder).encode(PAGE), np.int32)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        ids = torch.tensor(tokens[None]).long()
        theirs = [model(ids, past_key_values=c).logits[0].numpy() for c in (None, HalfCache())]
    del model
    ours = log_probs(open_checkpoint(folder), "cpu", tokens, [150, len(tokens) - 174, *SHORT])
    truth, half, ours = (log_softmax(each.astype(float)) for each in (*theirs, ours))
    found = [np.median((np.exp(truth) * (truth - each)).sum(-1)) for each in (ours, half)]
    found.append(np.exp((truth - ours)[np.arange(len(tokens) - 1), tokens[1:]].mean()))
    print(name, "KL {:.1e}, and {:.1e} from the cache alone; perplexity {:.5f}".format(*found))
    return found


@pytest.mark.full
@both
def test_logits_match_as_closely_as_smollm2s_or_as_a_float16_cache_allows(name):
    ours, from_cache, perplexity = errors(name)
    assert ours <= 2 * max(errors(DEMO_REPO)[0], from_cache)
    assert perplexity == pytest.approx(1, abs=0.01)


@pytest.mark.full
@both
def test_an_sdks_call_goes_there_and_back(name, tmp_path):
    path = tmp_path / "model.gguf"
    downloaded(resolve_model, name)
    quantize = [sys.executable, "-m", "pintpot", "quantize", name, str(path), "Q8_0"]
    subprocess.run(quantize, check=True, capture_output=True)
    runtime = start(Options.of(str(path), ctx_size=2048, reasoning="off"), {"temperature": 0})
    messages = [{"role": "user", "content": "Read notes.txt. What is the code word in it?"}]
    with (
        closing(runtime),
        serving(runtime, 5) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0) as client,
    ):
        ask = functools.partial(client.chat.completions.create, model="", tools=[READ])
        first = ask(messages=messages)
        (call,) = first.choices[0].message.tool_calls
        assert json.loads(call.function.arguments) == {"path": "notes.txt"}
        result = {"role": "tool", "tool_call_id": call.id, "content": "The code word is kestrel."}
        second = ask(messages=[*messages, first.choices[0].message, result])
    assert "kestrel" in second.choices[0].message.content
    # The call came back as it was written, so none of it is read again.
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1
