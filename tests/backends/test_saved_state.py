"""Exporting and importing pages and slots, on the reference and on the CPU."""

from dataclasses import replace

import numpy as np
import pytest

from pintpot.backends import create_backend
from pintpot.backends.cpu import CpuBackend, instruction_sets
from pintpot.core.step import SHORT_SPAN
from pintpot.loader import load_model, open_checkpoint
from tests.backends.test_step import CAPACITY, PLAIN_CODECS, TABLES, every_device, feed, span


@pytest.fixture
def model(standin):
    return load_model(open_checkpoint(standin("tiny", "f32")))


def exported(export, index, size):
    """Read-only and unaligned, as a file's bytes may be."""
    out = np.empty(size + 1, np.uint8)[1:]
    export(index, out)
    out.flags.writeable = False
    return out


def move(source, target):
    """The first two pages and the state of sequence 0, to be the target's sequence 1."""
    for old, new in TABLES[:2, :2].T.tolist():
        target.import_page(new, exported(source.export_page, old, source.page_bytes))
    target.import_slot(1, exported(source.export_slot, 0, source.slot_bytes))


@every_device
@pytest.mark.parametrize("codec", PLAIN_CODECS)
@pytest.mark.parametrize("last", [3, 30])
def test_another_back_end_carries_on_from_exported_state(model, device, codec, last):
    capacity = replace(CAPACITY, key_codec=codec, value_codec=codec)
    source = create_backend(model, capacity, device, 2)
    target = create_backend(model, replace(capacity, pages=126, slots=2, step_tokens=40), device, 1)
    feed(source, [70 - last, last])
    source.rewind(0, 1)
    feed(target, [12], slot=1)
    move(source, target)

    back = min(last, SHORT_SPAN) - 1
    with pytest.raises(ValueError, match="rewound"):
        target.rewind(1, back + 1)
    source.rewind(0, back - 1)
    target.rewind(1, back - 1)
    at = 70 - back
    np.testing.assert_array_equal(feed(target, [12, 1], at, slot=1), feed(source, [12, 1], at))


@pytest.mark.parametrize("codec", PLAIN_CODECS)
def test_instruction_sets_share_one_layout(model, codec):
    capacity = replace(CAPACITY, key_codec=codec, value_codec=codec)
    source, target = (CpuBackend(model, capacity, 1, instruction_sets()[at]) for at in (0, -1))
    feed(source, [70])
    move(source, target)
    np.testing.assert_allclose(feed(target, [1], 70, slot=1), feed(source, [1], 70), atol=0.05)


@every_device
def test_a_wrong_size_or_index_is_refused(model, device):
    backend = create_backend(model, CAPACITY, device, 1)
    for kind, count in (("page", CAPACITY.pages), ("slot", CAPACITY.slots)):
        size = getattr(backend, f"{kind}_bytes")
        for index, length in ((-1, size), (count, size), (0, size - 1), (0, size + 1)):
            for verb in ("export", "import"):
                with pytest.raises(ValueError, match="page or slot"):
                    getattr(backend, f"{verb}_{kind}")(index, np.zeros(length, np.uint8))


@every_device
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_garbage_does_not_outlast_its_sequence(model, device):
    backend = create_backend(model, CAPACITY, device, 2)
    expected = feed(backend, [20, 1])
    with pytest.raises(ValueError, match="damaged"):
        backend.import_slot(0, np.full(backend.slot_bytes, 255, np.uint8))
    garbage = np.full(max(backend.slot_bytes, backend.page_bytes), 255, np.uint8)  # all NaN
    backend.import_page(int(TABLES[0, 0]), garbage[: backend.page_bytes])
    garbage[[0, backend.slot_bytes - 1]] = SHORT_SPAN
    backend.import_slot(0, garbage[: backend.slot_bytes])
    feed(backend, [1, 12], 30)
    np.testing.assert_array_equal(feed(backend, [20, 1]), expected)


@every_device
def test_recurrent_state_does_not_depend_on_the_start(model, device):
    model.layers, model.mixers = model.layers[:3], model.mixers[:3]  # no attention
    backend = create_backend(model, CAPACITY, device, 2)
    expected = feed(backend, [70, 5])[70:]
    feed(backend, [70])
    np.testing.assert_array_equal(backend.step([replace(span(70, 5), start=7)]), expected)


@every_device
def test_a_model_without_recurrent_state_exports_empty_slots(standin, device):
    model = load_model(open_checkpoint(standin("tiny-llama", "f32")))
    source, target = (create_backend(model, CAPACITY, device, 1) for _ in range(2))
    assert source.slot_bytes == 0
    feed(source, [70])
    move(source, target)
    np.testing.assert_array_equal(feed(target, [2], 70, slot=1), feed(source, [2], 70))
