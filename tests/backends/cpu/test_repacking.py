from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from pintpot.backends.cpu import instruction_sets
from pintpot.backends.cpu.repacking import repack_iq3_s, repack_routers
from pintpot.core.step import SHORT_SPAN, Span
from pintpot.core.tensor import Tensor
from pintpot.errors import SettingsError
from pintpot.formats.quants import to_floats
from pintpot.options import Options
from pintpot.plan.search.repacking import choose_repacking
from pintpot.runtime import load_backend
from pintpot.runtime.cache_migration import fingerprint
from tests.backends.cpu.test_matmul import INT8_STEP, multiply, random_matrix


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize("tokens", [1, 5, 20])
def test_repacked_weights_give_the_same_products(isa, tokens):
    stored = random_matrix("IQ3_S", 768)
    x = np.random.default_rng(0).standard_normal((tokens, 768))
    widened = repack_iq3_s([stored], threads=2)["w"]
    assert widened.data.nbytes > stored.data.nbytes
    found, exact = multiply(widened, x, isa), x @ to_floats(stored).T
    assert (found - exact).std() < INT8_STEP / 12**0.5 * exact.std()
    if tokens > SHORT_SPAN or isa == "avx2":  # or else they take another matvec
        np.testing.assert_array_equal(found, multiply(stored, x, isa))


def test_a_copy_that_the_system_refuses_names_the_flag():
    data = np.broadcast_to(np.uint8(0), (2**30, 2**24, 110))
    with pytest.raises(SettingsError, match="--no-repack"):
        repack_iq3_s([Tensor("w", "IQ3_S", (2**30, 2**24, 256), data)], threads=1)


def test_a_router_is_narrowed_only_if_nothing_is_lost():
    values = np.random.default_rng(0).standard_normal((8, 64), np.float32)
    exact = Tensor("blk.0.ffn_gate_inp.weight", "F32", values.shape, values.view(np.uint8))
    assert not repack_routers([exact])
    rounded = replace(exact, data=(values.view(np.uint32) & 0xFFFF0000).view(np.uint8))
    narrowed = repack_routers([rounded])[exact.name]
    assert narrowed.type == "BF16"
    np.testing.assert_array_equal(to_floats(narrowed), to_floats(rounded))


@pytest.mark.parametrize("mmap", [True, False])
def test_a_repacked_model_gives_the_same_logits_and_is_planned_larger(standin, mmap):
    found = {}
    for repack in (False, True):
        settings = Options.of(str(standin()), device="cpu", ctx_size=256, threads=2, repack=repack)
        loaded = load_backend(settings.with_values(mmap=mmap), outputs=20)
        with closing(loaded.backend):
            span = Span(np.arange(20, dtype=np.int32), 0, np.zeros(1, np.int32), 0, outputs=20)
            found[repack] = loaded.backend.step([span]).copy(), loaded
    (plain, as_stored), (fast, repacked) = found.values()
    np.testing.assert_array_equal(fast, plain)
    assert repacked.model.weight_bytes > as_stored.model.weight_bytes
    assert fingerprint(repacked.checkpoint) == fingerprint(as_stored.checkpoint)
    assert (
        repacked.plan.fit.memories[0].parts["weights"]
        > as_stored.plan.fit.memories[0].parts["weights"]
    )


def test_repacking_takes_only_spare_memory():
    tensors = [random_matrix("IQ3_S", 256, rows=100)] * 10  # 110,000 bytes, and 134,000 widened
    assert choose_repacking(None, tensors, 4, 35_000).growth == 24_000
    assert not choose_repacking(None, tensors, 4, 34_000).growth
    assert not choose_repacking(None, tensors, 16, 134_000).growth
    assert not choose_repacking(False, tensors, 4, 134_000).growth
    assert choose_repacking(True, tensors, 16, 35_000).growth == 24_000
    refused = choose_repacking(True, tensors, 4, 34_000)
    assert not refused.growth
    assert "Lower -c" in refused.warnings[0]
