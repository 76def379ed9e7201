"""These tests run under Triton's interpreter, or with --gpu on the first GPU."""

from contextlib import ExitStack, closing

import pytest

from pintpot.backends import gpu
from pintpot.core.placement import Gpu, Placement, Share
from pintpot.models import load_model, open_checkpoint
from tests.oracles.required import missing


@pytest.fixture(scope="session")
def device(request):
    if problem := gpu.missing():
        missing(problem)
    return "cuda" if request.config.getoption("--gpu") else "interpret"


@pytest.fixture(scope="session")
def gpu_info(device):
    return gpu.find_gpus()[0] if device == "cuda" else Gpu(0, "pretend", 1 << 33, 1 << 33, 86, 4)


@pytest.fixture
def start(device, gpu_info):
    """`start(model, capacity, layers=(4, 4))`: two shares of the one GPU act as two GPUs."""
    with ExitStack() as stack:

        def create(model, capacity, layers=None, cpu_moe=0, cache=0, **options):
            shares = tuple(Share(gpu_info, count, cache) for count in layers or [len(model.mixers)])
            options = {"device": device, "checked": False} | options
            backend = gpu.GpuBackend(model, capacity, Placement(shares, cpu_moe), 2, **options)
            return stack.enter_context(closing(backend))

        yield create


@pytest.fixture
def tiny(standin):
    """`tiny(size, mix, layers)`: a stand-in, cut to some of its layers."""

    def load(size="tiny", mix="ud_iq4_xs", layers=slice(None), **options):
        model = load_model(open_checkpoint(standin(size, mix, **options)))
        model.layers, model.mixers = model.layers[layers], model.mixers[layers]
        return model

    return load
