"""Images in prompts, on a back end that hashes every embedding and position that it is given."""

import threading
from dataclasses import replace

import numpy as np
import pytest

from pintpot.core.config import SpeculationConfig
from pintpot.core.step import EMBEDDED, Span
from pintpot.engine import PromptImage
from pintpot.engine.context_shift import History, kept_tokens, shift
from pintpot.engine.images import EmbeddingCache, SequenceImages
from pintpot.errors import ContextOverflowError, RequestError
from tests.support.driver import PATIENCE, Run, alone, greedy, together

PAD = 49


class Image:
    def __init__(self, seed, rows, columns):
        self.seed, self.rows, self.columns, self.encoded = seed, rows, columns, 0
        self.embeddings = np.random.default_rng(seed).random((rows * columns, 4), np.float32)

    def embed(self):
        self.encoded += 1
        return self.embeddings


def ask(*parts, max_tokens=4, **fields):
    prompt, images = [], []
    for part in parts:
        if isinstance(part, Image):
            digest = bytes([part.seed])
            images.append(PromptImage(len(prompt), part.rows, part.columns, digest, part.embed))
            part = [PAD] * len(part.embeddings)
        prompt += part
    return greedy(prompt, max_tokens, images=images, **fields)


def plain_answer(backend, *parts, count=4):
    """Token by token, with positions counted as the model's authors do."""
    inputs, position = [], 0
    for part in parts:
        if isinstance(part, Image):
            for index, row in enumerate(part.embeddings):
                y, x = divmod(index, part.columns)
                inputs.append((EMBEDDED, (position, position + y, position + x), row[None]))
            position += max(part.rows, part.columns)
        else:
            inputs += [(token, (position + i,) * 3, None) for i, token in enumerate(part)]
            position += len(part)
    answer, pages = [], np.arange(backend.capacity.pages)
    for index, (token, where, row) in enumerate(inputs):
        (logits,) = backend.step(
            [Span(np.array([token]), index, pages, 0, 1, np.array([where]), row)]
        )
        if index == len(inputs) - 1 and len(answer) < count:
            answer.append(int(logits.argmax()))
            inputs.append((answer[-1], (position + len(answer) - 1,) * 3, None))
    return answer


@pytest.mark.parametrize("ubatch_size", [8, 32, 512])
@pytest.mark.parametrize("kind", ["none", "ngram", "mtp"])
def test_positions_and_embeddings_reach_chunks_decoding_and_drafts(make_engine, ubatch_size, kind):
    model = {"bias": 3.5, "mtp": True}
    engine, _ = make_engine(
        ubatch_size=ubatch_size, speculation=SpeculationConfig.of(kind), **model
    )
    parts = Image(1, 5, 9), Image(2, 1, 1), [*range(23)], Image(3, 11, 3), [1, 2]
    run = alone(engine, ask(*parts, max_tokens=40))
    assert run.ids == plain_answer(make_engine(**model)[1], *parts, count=40)
    assert [part.encoded for part in parts if isinstance(part, Image)] == [1, 1, 1]
    assert kind == "none" or run.finish.drafts[kind].accepted


@pytest.mark.parametrize("tier", ["device", "ram", "disk"])
def test_every_tier_keys_on_the_pixels(make_engine, tier):
    sizes = {"ctx_size": 256, "recurrent": False, "ram": 50 * (tier == "ram")}
    sizes["disk"] = 50 * (tier == "disk")
    engine, _ = make_engine(**sizes)
    first = alone(engine, ask([1] * 10, Image(1, 10, 12), [2]))
    if tier == "ram":
        alone(engine, greedy([3] * 250))
    if tier == "disk":
        engine.close()
        engine, _ = make_engine(**sizes)
    engine._core.scheduler._embeddings = EmbeddingCache()
    again = alone(engine, ask([1] * 10, same := Image(1, 10, 12), [2]))
    assert (again.finish.cached_tokens, same.encoded, again.ids) == (130, 0, first.ids)
    for other in (Image(2, 10, 12), Image(1, 12, 10), [PAD] * 120):
        assert alone(engine, ask([1] * 10, other, [2])).finish.cached_tokens == 10


@pytest.mark.parametrize("alignment", [0, 8])
def test_a_prompt_resumes_in_the_middle_of_an_image(make_engine, alignment):
    engine, backend = make_engine(alignment=alignment)
    parts = [1] * 10, Image(1, 10, 12), [2]
    run = Run(ask(*parts))
    backend.before_step = lambda: len(backend.steps) == 1 and run.handle.cancel()
    assert alone(engine, run).finish.reason == "cancelled"
    backend.before_step = lambda: None
    again = alone(engine, ask(*parts))
    assert (again.finish.cached_tokens, parts[1].encoded) == (64, 1)
    assert again.ids == plain_answer(make_engine()[1], *parts)


def test_a_pre_empted_request_keeps_its_images(make_engine):
    engine, _ = make_engine(ctx_size=256, snapshots=0)
    prompts = [([n], Image(n, 6, 9), [2]) for n in (1, 2)]
    runs = together(engine, *(ask(*parts, max_tokens=150) for parts in prompts))
    assert engine.stats().totals.preemptions
    assert [run.ids for run in runs] == [
        plain_answer(make_engine()[1], *p, count=150) for p in prompts
    ]


def test_a_shift_drops_one_image_and_moves_the_next(make_engine):
    engine, _ = make_engine(ctx_size=128, keep=8)
    kept = Image(2, 3, 7)
    run = alone(engine, ask([1] * 40, Image(1, 5, 8), [2] * 5, kept, [3] * 12, max_tokens=20))
    after = [1] * 8 + [2] * 5, kept, [3] * 12 + run.ids[:10]
    assert run.finish.truncated
    assert run.ids[10:] == plain_answer(make_engine()[1], *after, count=10)


@pytest.mark.parametrize("length", [32, 33, 50, 90])
@pytest.mark.parametrize("size", [3, 14, 31])
def test_a_shift_never_splits_an_image(length, size):
    for first in range(length - size + 1):
        starts = range(first, length - size + 1, size + first % 3)
        images = SequenceImages(PromptImage(at, 1, size, b"%d" % at, list) for at in starts)
        images.hash_into(tokens := np.arange(length, dtype=np.int32))
        before = History(tokens, [], images)
        after = shift(before, kept_tokens(first % 7, before, 32), 32)
        assert 0 < len(after.tokens) < 32
        after.images.hash_into(rehashed := np.maximum(after.tokens, 0))
        assert rehashed.tolist() == after.tokens.tolist()


def raising(error):
    def embed():
        raise error

    return embed


@pytest.mark.parametrize(
    ("embed", "message", "bad_request"),
    [
        (raising(RequestError("it is cut short")), "cut short", True),
        (raising(MemoryError("no room")), "no room", False),
        (lambda: np.zeros((5, 4)), "shape", False),
        (lambda: np.full((6, 4), np.nan), "damaged", False),
        (lambda: iter([None]), "could not be encoded", False),
    ],
)
def test_an_image_that_fails_ends_only_its_request(make_engine, embed, message, bad_request):
    engine, _ = make_engine()
    broken = greedy([1] * 90, images=[PromptImage(70, 2, 3, b"x", embed)])
    other, failed = together(engine, greedy([2], 30), broken)
    assert (failed.finish.reason, failed.finish.bad_request) == ("error", bad_request)
    assert message in failed.finish.error
    assert other.ids == plain_answer(make_engine()[1], [2], count=30)
    assert alone(engine, ask([1], Image(1, 2, 3))).finish.reason == "length"


def test_images_are_encoded_one_at_a_time_while_others_decode(make_engine):
    engine, _ = make_engine(parallel=3)
    stream, parts = Run(greedy([2], 60)), []

    def in_parts(image):
        for _ in range(5):
            parts.append((image.seed, len(stream.ids)))
            yield None
        yield image.embeddings

    images = Image(1, 2, 3), Image(2, 2, 3)
    for image in images:
        image.embed = lambda image=image: in_parts(image)
    _, *runs = together(engine, stream, *(ask([1], image) for image in images))
    assert [seed for seed, _ in parts] == [1] * 5 + [2] * 5
    assert len({tokens for _, tokens in parts}) == 10
    assert [run.ids for run in runs] == [plain_answer(make_engine()[1], [1], i) for i in images]


def test_cancelling_drops_a_half_encoded_image(make_engine):
    engine, _ = make_engine()
    dropped = threading.Event()

    def endless():
        try:
            while True:
                yield run.handle.cancel()
        finally:
            dropped.set()

    run = Run(greedy([1] * 9, images=[PromptImage(1, 2, 3, b"x", endless)]))
    runs = together(engine, run, ask([1], Image(1, 2, 3)))
    assert [each.finish.reason for each in runs] == ["cancelled", "length"]
    assert dropped.wait(PATIENCE)


def test_only_the_latest_embeddings_are_kept():
    images = [Image(1, 2, 2), Image(2, 2, 2), Image(3, 2, 2), Image(4, 9, 9)]
    cache = EmbeddingCache(2 * images[0].embeddings.nbytes)
    for number in (0, 1, 0, 2, 3, 3, 0, 1):
        cache.get(ask(images[number]).images[0], None)
    assert [image.encoded for image in images] == [1, 2, 1, 2]


def test_misplaced_images_are_refused_at_once(make_engine):
    engine, _ = make_engine(ctx_size=64, keep=0)
    image = PromptImage(2, 2, 3, b"x", list)
    for images, message in (
        ([replace(image, start=5)], "ends at token 11"),
        ([image, replace(image, start=3)], "share tokens"),
    ):
        with pytest.raises(RequestError, match=message):
            engine.submit(greedy([1] * 10, images=images), print)
    with pytest.raises(ContextOverflowError):
        engine.submit(ask([1], Image(1, 8, 8)), print)
    with pytest.raises(RequestError, match="rows"):
        replace(image, rows=0)


def test_one_image_more_than_is_kept_costs_one_more_encoding(make_engine):
    engine, _ = make_engine()
    images = [Image(seed, 2, 2) for seed in range(5)]
    engine._core.scheduler._embeddings = EmbeddingCache(4 * images[0].embeddings.nbytes)
    for system_prompt in ([1], [2], [3]):
        alone(engine, ask(system_prompt, *images, [4]))
    assert [image.encoded for image in images] == [3, 1, 1, 1, 1]


def needing_all(request):
    return replace(request, images=[replace(each, needed=True) for each in request.images])


def test_a_prompt_is_cut_short_of_the_images_that_it_is_about(make_engine):
    engine, _ = make_engine(ctx_size=128, keep=8)
    images = Image(1, 5, 8), Image(2, 5, 10), [3] * 5
    run = alone(engine, needing_all(ask([1] * 40, *images)))
    assert run.ids == plain_answer(make_engine()[1], [1] * 8, *images)


@pytest.mark.parametrize("sizes", [[(11, 11)], [(8, 8), (8, 8)]])
def test_a_prompt_that_would_lose_such_an_image_is_refused(make_engine, sizes):
    engine, _ = make_engine(ctx_size=128, keep=4)
    request = ask([1] * 4, *(Image(seed, *size) for seed, size in enumerate(sizes)), [3] * 5)
    assert alone(engine, request).finish.truncated
    with pytest.raises(ContextOverflowError):
        engine.submit(needing_all(request), print)
