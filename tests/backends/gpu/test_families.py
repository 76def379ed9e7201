"""The families that are not Qwen's shape, wherever their parts are put."""

import pytest

from pintpot.backends.reference import ReferenceBackend
from pintpot.loader import load_model, open_checkpoint
from tests.backends.gpu.steps import CAPACITY, HALF, INT8, feed, typical
from tests.quantize.folders import write_model
from tests.support.sample import sampled

CASES = {
    "granitemoe": ("granitemoe", {}),
    "granitemoe, half in RAM and cached": ("granitemoe", {"cpu_moe": 1, "cache": 700_000}),
    "granitemoe, streamed": ("granitemoe", {"cpu_moe": 2}),
    "smollm3": ("smollm3", {}),
}


@pytest.mark.parametrize("case", sampled(CASES, ["granitemoe, half in RAM and cached"]))
def test_logits_match(start, standin, tmp_path, case):
    family, placement = CASES[case]
    folder = write_model(tmp_path / "model", family, open_checkpoint(standin()).vocabulary)
    model = load_model(open_checkpoint(folder))
    model.layers, model.mixers = model.layers[2:], model.mixers[2:]  # the last has no rope
    counts = [290 if "streamed" in case else 33, 3, 1]
    expected = feed(ReferenceBackend(model, CAPACITY), counts)
    found = feed(start(model, CAPACITY, **placement), counts)
    for rows in (slice(-4), slice(-4, None)):
        assert typical(found[rows], expected[rows]) < HALF


LAYERS = {  # one of each kind
    "tiny-gemma4": slice(4, 6),
    "tiny-gemma4-dense": slice(4, 6),
    "tiny-gpt-oss": slice(2, 4),
    "tiny-qwen3moe": slice(1),
    "tiny-qwen3next": slice(2, 4),
}


@pytest.mark.parametrize("mix", sampled(["f32", ""], ["f32"]))
@pytest.mark.parametrize("size", sampled(LAYERS, ["tiny-gemma4"]))
def test_a_stand_in_matches_past_its_window(start, tiny, size, mix):
    """The empty mix has the types of the published file."""
    model, counts = tiny(size, mix, LAYERS[size]), [70, 3, 1]
    expected = feed(ReferenceBackend(model, CAPACITY), counts)
    found = feed(start(model, CAPACITY), counts)
    assert typical(found[:70], expected[:70]) < HALF
    assert typical(found[70:], expected[70:]) < (HALF if mix else INT8)


def test_an_embedding_model_gives_its_hidden_states(start, standin, tmp_path):
    folder = write_model(tmp_path / "model", "smollm3", open_checkpoint(standin()).vocabulary)
    model = load_model(open_checkpoint(folder).with_hyperparameters({"pooling_type": 1}))
    model.layers, model.mixers = model.layers[3:], model.mixers[3:]
    expected = feed(ReferenceBackend(model, CAPACITY), [12, 1])
    found = feed(start(model, CAPACITY), [12, 1])
    assert found.shape[1] == model.hidden_size != model.vocab_size
    assert typical(found, expected) < HALF
