"""A first start that fails its check goes on with fewer features, and later starts remember."""

from dataclasses import replace

import numpy as np
import pytest

from pintpot.backends import create_backend, gpu
from pintpot.backends.gpu.device import GRAPHS, MEMORY_OPERATIONS
from pintpot.backends.gpu.executor.platform import TUNED_KERNELS
from pintpot.backends.gpu.selfcheck.cases import CheckCase
from pintpot.backends.gpu.selfcheck.models import RandomWeights
from pintpot.backends.gpu.selfcheck.stamp import verdicts_in
from pintpot.backends.gpu.waiting import DeviceTimeoutError
from pintpot.core.placement import Placement, Share
from pintpot.errors import GpuStartError
from tests.backends.gpu import steps
from tests.backends.gpu.cuda.fake_driver import COARSE_CUDA

CAPACITY = replace(steps.CAPACITY, step_tokens=1)


@pytest.fixture(scope="module")
def model():
    make = RandomWeights()
    return make.model(make.attention(1, 1, 32, True), "Q4_0")


@pytest.fixture
def first_start(library, gpu_info, model, monkeypatch):
    monkeypatch.setattr(gpu, "CUDA", COARSE_CUDA)
    return lambda: create_backend(model, CAPACITY, "cuda", 1, Placement((Share(gpu_info, 1),), 1))


def features_of(platform, gpu_info):
    device = platform.open(gpu_info)
    device.close()
    return device.features | (
        {TUNED_KERNELS} if platform.kernel_set is gpu.CUDA.kernel_set else set()
    )


@pytest.fixture
def verdicts(gpu_info, monkeypatch):
    """`verdicts(rule)`: each case's error is `rule(features)`. Returns the features of each."""

    def set_rule(rule):
        seen = []

        def error(case, platform, threads):
            seen.append(features_of(platform, gpu_info))
            return rule(seen[-1])

        monkeypatch.setattr(CheckCase, "error", error)
        return seen

    return set_rule


EVERYTHING = {GRAPHS, MEMORY_OPERATIONS, TUNED_KERNELS}


@pytest.mark.parametrize("bad", [*({each} for each in sorted(EVERYTHING)), {GRAPHS, TUNED_KERNELS}])
def test_only_what_fails_is_lost_and_every_start_says_so(
    first_start, verdicts, gpu_info, caplog, bad
):
    seen = verdicts(lambda features: float(bool(features & bad)))
    for _ in range(2):
        seen.clear()
        caplog.clear()
        backend = first_start()
        backend.close()
        kept = features_of(backend.platform, gpu_info)
        assert kept == (EVERYTHING - bad if len(bad) == 1 else set())
        assert all(text in caplog.text for text in ("computes layer 0 wrongly", "SLOWER", *bad))
    assert not seen, "the second start checks nothing"


def test_a_gpu_that_is_always_wrong_is_refused_each_time(first_start, verdicts):
    seen = verdicts(lambda _: 1.0)
    for _ in range(2):
        seen.clear()
        with pytest.raises(GpuStartError, match="computes layer 0 wrongly"):
            first_start()
        assert (seen[0], seen[-1]) == (EVERYTHING, set())


@pytest.mark.parametrize("hangs", [False, True])
def test_after_a_check_that_loses_the_gpu_the_next_start_is_plain(
    library, first_start, verdicts, caplog, hangs
):
    def crash(features):
        if hangs:
            raise DeviceTimeoutError
        library.fault = "an illegal address"
        return 1.0

    seen = verdicts(crash)
    with pytest.raises(GpuStartError, match="The next start will try it without"):
        first_start()
    assert seen == [EVERYTHING]
    library.fault, seen = None, verdicts(lambda _: 0.0)
    first_start().close()
    assert seen[0] == set() and "The last check of emulated crashed" in caplog.text


@pytest.mark.parametrize("may_crash", [False, True])
def test_a_driver_that_dies_while_it_compiles_leaves_word(
    first_start, gpu_info, monkeypatch, may_crash
):
    platform = replace(COARSE_CUDA, loading_may_crash=may_crash)
    monkeypatch.setattr(gpu, "CUDA", platform)
    folder, found = platform.check_stamp(gpu_info, set()).parent.parent, []

    def load(device, kernels):
        found.extend(verdict.cause for verdict in verdicts_in(folder))
        raise KeyboardInterrupt

    monkeypatch.setattr(gpu.CudaDevice, "load", load)
    with pytest.raises(KeyboardInterrupt):
        first_start()
    assert found == ["The check crashed"] * may_crash and not verdicts_in(folder)


def test_an_interrupted_check_costs_no_feature(first_start, verdicts):
    def interrupt(features):
        raise KeyboardInterrupt

    verdicts(interrupt)
    with pytest.raises(KeyboardInterrupt):
        first_start()
    seen = verdicts(lambda _: 0.0)
    first_start().close()
    assert seen[0] == EVERYTHING


@pytest.mark.full
def test_graphs_that_run_nothing_are_caught_by_the_real_check(library, first_start, start, model):
    library.ignored.add("cuGraphLaunch")
    backend = first_start()
    found = steps.feed(backend, [1])
    assert not backend.describe()["graphs"]
    backend.close()
    np.testing.assert_array_equal(found, steps.feed(start(model, CAPACITY, cpu_moe=1), [1]))


@pytest.mark.full
def test_a_wrong_fused_kernel_costs_only_the_fusing(library, first_start, caplog):
    run = library.gpu.run
    library.gpu.run = lambda kernel, *rest: kernel.parts[1:] or run(kernel, *rest)
    backend = first_start()
    assert np.isfinite(steps.feed(backend, [1])).all() and backend.describe()["graphs"]
    backend.close()
    assert "It passes without tuned kernels, so" in caplog.text
