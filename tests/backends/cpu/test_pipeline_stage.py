"""The embeddings and first layers on the CPU, ahead of a GPU."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from pintpot.backends.cpu import CpuBackend, CpuStage, measure
from pintpot.formats import dequantize
from pintpot.loader import load_model, open_checkpoint
from tests.backends.test_step import BAD_STEPS, CAPACITY, feed, span

SPANS = [span(0, 20, 0), span(0, 3, 1, shift=5), span(0, 9, 2, shift=50)]
BATCH_ORDER = [1, 0, 2]


@pytest.fixture
def model(standin):
    return load_model(open_checkpoint(standin("tiny", "every")))


def test_no_layers_give_the_embeddings_in_batch_order(model):
    first = CpuStage(model, CAPACITY, 2, 0)
    tokens = np.concatenate([SPANS[index].tokens for index in BATCH_ORDER])
    expected = dequantize(model.embedding.data[tokens], model.embedding.type)
    np.testing.assert_allclose(first.step(SPANS), expected, rtol=1e-6, atol=1e-7)
    assert (first.recurrent, first.page_bytes, first.slot_bytes) == (False, 0, 0)
    nothing = np.empty(0, np.uint8)
    first.copy_page(0, 1)
    first.copy_slot(0, 1)
    first.rewind(0, 3)
    for transfer in (first.export_page, first.import_page, first.export_slot, first.import_slot):
        transfer(1, nothing)


@pytest.mark.parametrize("layers", [1, 5])
def test_the_other_layers_carry_on_to_the_whole_models_bits(model, layers):
    def the_rest(ops):
        x = model.begin(ops)
        for layer in range(layers, len(model.mixers)):
            x = model.advance(ops, x, layer)
        return model.finish(ops, x)

    first = CpuStage(model, CAPACITY, 2, layers)
    rest = CpuBackend(SimpleNamespace(forward=the_rest, vocab_size=0, mtp=None), CAPACITY, 2)
    found = []
    for each in (span(0, 70), span(70, 3), span(73, 1)):
        embedded = replace(each, tokens=np.full_like(each.tokens, -1))
        found.append(rest.step([replace(embedded, embeddings=first.step([each]))]).copy())
    expected = feed(CpuBackend(model, CAPACITY, 2), [70, 3, 1])
    np.testing.assert_array_equal(np.concatenate(found), expected)


@pytest.mark.parametrize("case", BAD_STEPS)
def test_it_refuses_the_steps_that_the_whole_model_does(model, case):
    with pytest.raises(ValueError, match="invalid step"):
        CpuStage(model, CAPACITY, 1, 0).step(BAD_STEPS[case])


def test_it_refuses_too_many_outputs_though_it_makes_none(model):
    with pytest.raises(ValueError, match="too many outputs"):
        CpuStage(model, replace(CAPACITY, step_outputs=2), 1, 0).step([span(0, 3)])


def test_it_keeps_the_state_of_its_own_layers_only(model):
    whole, half = measure(model, CAPACITY, 2), CpuStage.measure(model, CAPACITY, 2, 4)
    assert (2 * half.page_bytes, 2 * half.slot_bytes) == (whole.page_bytes, whole.slot_bytes)
    with pytest.raises(ValueError, match="layers"):
        CpuStage.measure(model, CAPACITY, 2, len(model.mixers))
