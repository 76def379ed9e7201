"""Each figure, against plain arithmetic on a back end's logits."""

import tracemalloc
from contextlib import closing

import numpy as np
import pytest

from pintpot import backends
from pintpot.chat import Tokenizer
from pintpot.core.step import Capacity
from pintpot.errors import ModelError
from pintpot.evaluate import needle_in_haystack, perplexity
from pintpot.evaluate.chunks import Chunks
from pintpot.evaluate.estimates import proportion
from pintpot.evaluate.saved_logits import SavedLogits, saving
from pintpot.evaluate.scorer import Scorer
from pintpot.loader import load_model, open_checkpoint


def quiet(step):
    pass


class Table:
    """A back end whose logits depend on the last token alone."""

    recurrent = False

    def __init__(self, logits):
        self.logits, self.vocab_size = logits, logits.shape[1]
        self.capacity = Capacity(99, 2, 16, 1, 5)

    def step(self, spans):
        (span,) = spans
        assert len(span.tokens) <= 16 and span.outputs <= 5
        return self.logits[span.tokens[len(span.tokens) - span.outputs :] % len(self.logits)]


def measured(reference, other, chunks, path):
    with saving(path, "first", reference.shape[1], chunks, "") as writer:
        perplexity.measure(Scorer(Table(reference)), chunks, None, writer, quiet)
    return perplexity.measure(Scorer(Table(other)), chunks, SavedLogits(path), None, quiet)


def test_perplexity_and_divergence_are_their_definitions(tmp_path):
    random = np.random.default_rng(0)
    first = 4 * random.standard_normal((50, 50), np.float32)
    second = first + random.standard_normal((50, 50), np.float32)
    chunks = Chunks(random.integers(50, size=(3, 70), dtype=np.int32), unscored=21)
    found, gap = measured(first, second, chunks, tmp_path / "saved")

    before, actual = chunks.tokens[:, 20:-1].ravel(), chunks.tokens[:, 21:].ravel()
    p, q = (np.exp(logits[before].astype(float)) for logits in (first, second))
    p, q = p / p.sum(1, keepdims=True), q / q.sum(1, keepdims=True)
    losses, each = -np.log(q[np.arange(147), actual]), (p * np.log(p / q)).sum(1)
    assert found.value == pytest.approx(np.exp(losses.mean()), 1e-5)
    assert found.error == pytest.approx(found.value * losses.std(ddof=1) / 147**0.5, 1e-5)
    expected = each.mean(), each.std(ddof=1) / 147**0.5, np.percentile(each, 99), each.max()
    assert (gap.mean.value, gap.mean.error, gap.p99, gap.max) == pytest.approx(expected, 1e-3)
    assert 0.3 < gap.top1.value == (p.argmax(1) == q.argmax(1)).mean() < 1


def test_qwens_vocabulary_takes_little_memory_and_a_model_agrees_with_its_saved_self(tmp_path):
    random = np.random.default_rng(0)
    logits = 3 * random.standard_normal((4, 248_320), np.float32)
    logits[0, :2] = 20, 20.0001
    chunks = Chunks(random.integers(248_320, size=(1, 41), dtype=np.int32), unscored=1)
    tracemalloc.start()
    _, gap = measured(logits, logits, chunks, tmp_path / "saved")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40 * 248_320 * 4 * 0.6  # all the rows at once would take more
    assert abs(gap.mean.value) < 1e-6 and gap.top1.value == 1


def test_logits_that_are_not_numbers_are_an_error_and_leave_no_file(tmp_path):
    logits = np.full((2, 2), np.nan, np.float32)
    with pytest.raises(ModelError, match="not numbers"):
        measured(logits, logits, Chunks(np.zeros((1, 4), np.int32), 1), tmp_path / "saved")
    assert list(tmp_path.iterdir()) == []


def test_a_share_of_all_or_none_still_has_an_error():
    assert proportion(0, 4).error == proportion(4, 4).error == pytest.approx(0.1)
    assert proportion(300, 400).error == pytest.approx((0.75 * 0.25 / 400) ** 0.5, 0.01)


@pytest.mark.parametrize("unscored", [1, 2, 70])
def test_endings_that_share_a_start_score_as_they_do_alone(standin, unscored):
    model = load_model(open_checkpoint(standin("tiny-dense", "q8_0")))
    random = np.random.default_rng(0)
    start = random.integers(256, size=unscored, dtype=np.int32)
    texts = [np.append(start, random.integers(256, size=n, dtype=np.int32)) for n in (9, 1, 20)]
    with closing(backends.create_backend(model, Capacity(2, 2, 32, 1, 8), "cpu", 1)) as backend:
        scorer = Scorer(backend)
        shared = [b.of_actual() for ending in scorer.score_endings(texts, unscored) for b in ending]
        alone = [block.of_actual() for text in texts for block in scorer.score(text, unscored)]
    assert len(np.concatenate(alone)) == 30
    np.testing.assert_allclose(np.concatenate(shared), np.concatenate(alone), atol=0.02)


class Copier:
    """Finishes a sentence that starts with `the` as it ended before, if that is within `reach`."""

    recurrent, vocab_size, capacity = False, 1024, Capacity(99, 2, 4096, 1, 4096)

    def __init__(self, reach, the):
        self.reach, self.the, self.text = reach, "".join(map(chr, the)), ""

    def step(self, spans):
        (span,) = spans
        self.text = self.text[: span.start] + "".join(map(chr, span.tokens))
        logits = np.zeros((span.outputs, 1024), np.float32)
        for row, end in zip(logits, range(len(self.text) - span.outputs + 1, 10**6), strict=False):
            asked = self.text[self.text.rfind(self.the, 0, end) : end]
            at = self.text.find(asked, max(0, end - self.reach), end - 1)
            row[ord(self.text[at + len(asked)]) if at >= 0 else 0] = 9
        return logits


@pytest.mark.parametrize(("reach", "recalled"), [(9999, [1] * 5), (1300, [0, 0, 1, 1, 1])])
def test_needles_are_recalled_by_depth(standin, reach, recalled):
    tokenizer = Tokenizer(open_checkpoint(standin()).vocabulary, 1024)
    haystack, questions = needle_in_haystack.build(tokenizer, 2000, seed=0)
    assert 1900 < len(haystack) + max(len(q) + len(a) for q, a in questions) <= 2000
    copier = Copier(reach, tokenizer.encode(" The"))
    found = needle_in_haystack.measure(Scorer(copier), tokenizer, 2000, 2, quiet)
    assert [share.value for share in found.by_depth.values()] == recalled
    assert found.overall.value == np.mean(recalled)


@pytest.mark.full
def test_a_trained_model_recalls_needles(demo_model, results):
    (result,) = results(demo_model, "--needle", 160, "--needle-trials", 1)
    assert result["needles"][0]["overall"]["value"] >= 0.8
