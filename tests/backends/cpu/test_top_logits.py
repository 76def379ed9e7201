"""The output head in two stages gives the logits that matter with the whole head's own bits."""

import json.decoder
import pydoc_data.topics
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.compare.models import trained
from pintpot.backends.cpu import CpuBackend, instruction_sets
from pintpot.backends.cpu.coarse_head import coarse_head_bytes
from pintpot.chat import Tokenizer
from pintpot.core.step import EMBEDDED, SHORT_SPAN, Capacity, Span
from pintpot.core.tensor import Tensor
from pintpot.engine import Sampling
from pintpot.engine.sampling import Sampler
from pintpot.loader import load_model, open_checkpoint
from tests.backends.cpu.test_matmul import random_matrix

VOCABULARY, HIDDEN = 9001, 256  # no whole number of tiles
PAGES = np.arange(16, dtype=np.int32)
NONE = np.zeros(0, np.int32)
every_set = pytest.mark.parametrize("isa", instruction_sets())


def head_alone(head, isa=None, cap=0):
    def forward(ops):
        (logits,) = ops.project(ops.outputs(ops.embed(head)), head)
        if cap:
            ops.soft_cap(logits, cap)
        return logits

    model = SimpleNamespace(forward=forward, vocab_size=head.shape[0], mtp=None)
    backend = CpuBackend(model, Capacity(16, 1, 64, SHORT_SPAN, 64), 2, isa)
    backend.copy_head()
    return backend


def span_of(x, **more):
    tokens = np.full(len(x), EMBEDDED, np.int32)
    return Span(tokens, 0, PAGES, 0, len(x), embeddings=np.float32(x), **more)


def inputs(count):
    return np.random.default_rng(1).standard_normal((count, HIDDEN))


def assert_the_best_are_exact(backend, x, top_k, adjusted=NONE):
    """Returns the share of the logits that were scored."""
    whole = backend.step([span_of(x)]).copy()
    partial = backend.step([span_of(x, top_k=top_k, adjusted=adjusted)])
    scored = partial != -np.inf
    np.testing.assert_array_equal(partial[scored], whole[scored])
    assert scored[:, adjusted].all()
    whole[:, adjusted] = -np.inf
    assert scored[whole >= np.sort(whole)[:, -top_k, None]].all()
    return scored.mean()


def test_a_soft_cap_follows_the_two_stages():
    head, x = random_matrix("Q6_K", HIDDEN, VOCABULARY), inputs(2)
    plain, capped = head_alone(head).step([span_of(x)]), head_alone(head, cap=2)
    np.testing.assert_allclose(capped.step([span_of(x)]), 2 * np.tanh(plain / 2), atol=2e-6)
    assert assert_the_best_are_exact(capped, x, 20) < 0.25


@every_set
@pytest.mark.parametrize("kind", ["Q8_0", "Q6_K", "Q5_1", "TQ4_1S", "BF16"])
@pytest.mark.parametrize(("tokens", "top_k"), [(1, 1), (SHORT_SPAN - 1, 20)])
def test_the_best_logits_are_exact_and_few_others_are_scored(isa, kind, tokens, top_k):
    backend = head_alone(random_matrix(kind, HIDDEN, VOCABULARY), isa)
    assert assert_the_best_are_exact(backend, inputs(tokens), top_k) < 0.05


@every_set
def test_tokens_that_the_sampler_changes_do_not_count_among_the_best(isa):
    backend, x = head_alone(random_matrix("Q8_0", HIDDEN, VOCABULARY), isa), inputs(1)
    order = np.argsort(backend.step([span_of(x)])[0]).astype(np.int32)
    assert_the_best_are_exact(backend, x, 5, adjusted=np.r_[order[-400:], order[:3], order[-1]])


@every_set
def test_outliers_that_line_up_with_the_input_stay_within_their_bounds(isa):
    """As in a trained head. A copy that clipped its largest weights would miss these tokens."""
    random = np.random.default_rng(2)
    weights = random.standard_t(2.5, (VOCABULARY, HIDDEN)) * random.lognormal(0, 1, HIDDEN) + 3
    backend = head_alone(Tensor.from_floats("head", np.float32(weights)), isa)
    for rows in np.split(random.permutation(VOCABULARY)[:32], 4):
        assert_the_best_are_exact(backend, weights[rows] - 3, 20)


def test_the_best_token_survives_even_a_bound_that_is_too_low():
    """This input lines up with the dither, so the token's estimate is 15 deviations short."""
    dither = np.random.RandomState(5489).randint(2**32, size=HIDDEN, dtype=np.uint32) / 2**32 - 0.5
    weights = np.float32(np.random.default_rng(3).standard_normal((VOCABULARY, HIDDEN)))
    weights[4567] = 5
    backend = head_alone(Tensor.from_floats("head", weights))
    assert_the_best_are_exact(backend, dither[None] + 0.1, 1)


def test_a_thin_margin_takes_the_whole_head():
    weights = np.float32(np.random.default_rng(3).standard_normal((VOCABULARY, HIDDEN)))
    weights[:, 0] = 1  # so that all logits are equal
    backend = head_alone(Tensor.from_floats("head", weights))
    assert assert_the_best_are_exact(backend, np.eye(1, HIDDEN), 20) == 1


@pytest.mark.parametrize("row", [0, 4567])  # one that the mean is taken from, and one that is not
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_damaged_row_shows_in_the_logits(row, value):
    weights = np.float32(np.random.default_rng(3).standard_normal((VOCABULARY, HIDDEN)))
    weights[row, 9] = value
    backend = head_alone(Tensor.from_floats("head", weights))
    assert not backend.step([span_of(np.ones((1, HIDDEN)), top_k=1)])[0, row] < np.inf


def test_one_span_that_needs_every_logit_gives_them_to_all():
    backend = head_alone(random_matrix("Q8_0", HIDDEN, VOCABULARY))
    assert np.isfinite(backend.step([span_of(inputs(1), top_k=1), span_of(inputs(1))])).all()
    assert np.isfinite(backend.step([span_of(inputs(SHORT_SPAN + 1), top_k=1)])).all()


@pytest.mark.parametrize("more", [{"top_k": -1}, {"top_k": 1, "adjusted": np.int32([VOCABULARY])}])
def test_what_is_out_of_range_is_refused(more):
    with pytest.raises(ValueError, match="out of range"):
        head_alone(random_matrix("Q8_0", HIDDEN, VOCABULARY)).step([span_of(inputs(1), **more)])


def test_only_a_large_head_of_many_bits_gets_a_copy():
    assert coarse_head_bytes(random_matrix("Q6_K", HIDDEN, VOCABULARY)) == 9008 * HIDDEN * 7 // 16
    for kind, rows in (("Q6_K", 1000), ("Q3_K", VOCABULARY), ("FP8", VOCABULARY)):
        assert coarse_head_bytes(random_matrix(kind, HIDDEN, rows)) == 0


def final_states(checkpoint, model, count):
    """What the head reads, for prose and code in turn."""
    tokenizer = Tokenizer(checkpoint.vocabulary, model.vocab_size)
    code = "".join(
        path.read_text() for path in sorted(Path(json.__file__).parents[1].glob("a*.py"))
    )
    texts = [tokenizer.encode(each) for each in ("".join(pydoc_data.topics.topics.values()), code)]

    def forward(ops):
        x = model.begin(ops)
        for layer in range(len(model.layers)):
            x = model.advance(ops, x, layer)
        return ops.norm(x, model.norm)

    headless = SimpleNamespace(forward=forward, vocab_size=model.vocab_size, mtp=None)
    with closing(CpuBackend(headless, Capacity(16, 1, 400, 1, 400), 2)) as backend:
        for number in range(count // 400):
            tokens = np.int32(texts[number % 2][number // 2 * 400 :][:400])
            yield from np.split(backend.step([Span(tokens, 0, PAGES, 0, 400)]), 400 // SHORT_SPAN)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "count"), [("demo", 22_000), ("Granite-1B-A400M", 24_000), ("SmolLM2-1.7B", 4000)]
)
def test_no_sampled_token_of_a_trained_model_changes(demo_model, name, count):
    checkpoint = open_checkpoint(demo_model if name == "demo" else trained(name))
    model = load_model(checkpoint)
    backend, qwen = head_alone(model.head), Sampling(temperature=1, top_k=20, presence_penalty=1.5)
    settings = [replace(qwen, seed=seed) for seed in range(SHORT_SPAN - 2)]
    settings += [Sampling(temperature=0), Sampling(temperature=2, top_k=40, seed=0)]
    whole, partial = ([Sampler(x, NONE, NONE, model.vocab_size) for x in settings] for _ in "ab")
    scored = []
    for states in final_states(checkpoint, model, count):
        spans = [span_of(state[None]) for state in states]
        expected = [each.sample(row) for each, row in zip(whole, backend.step(spans), strict=True)]
        rows = backend.step([a.with_top_k(b, []) for a, b in zip(partial, spans, strict=True)])
        scored.append(np.isfinite(rows).mean())
        assert [each.sample(row) for each, row in zip(partial, rows, strict=True)] == expected
    print(f"\n{name}: {np.mean(scored):.1%} of the head was scored")
    assert len(scored) * SHORT_SPAN == count
    assert np.mean(scored) < 0.1
