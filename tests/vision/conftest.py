import functools
from contextlib import ExitStack, closing

import pytest

from pintpot import vision
from pintpot.backends import gpu
from pintpot.core.placement import Gpu
from pintpot.formats.mmproj import open_mmproj
from pintpot.models.families.qwen35_vision import load_vision
from tests.oracles.required import missing
from tools.vision_standin import write_mmproj


@pytest.fixture(scope="session")
def mmproj(tmp_path_factory):
    """`mmproj(type, **changes)`: a tiny encoder's file. Shared: copy to change it."""

    @functools.cache
    def write(type="F16", **changes):
        return write_mmproj(
            tmp_path_factory.mktemp("encoder") / "mmproj.gguf", type=type, **changes
        )

    return write


@pytest.fixture(scope="session")
def tiny_encoder(mmproj):
    return lambda *type, **changes: load_vision(open_mmproj(mmproj(*type, **changes)))


@pytest.fixture
def gpu_device(request):
    """Triton's interpreter, or with --gpu the first GPU."""
    if problem := gpu.missing():
        missing(problem)
    if request.config.getoption("--gpu"):
        return "cuda", gpu.find_gpus()[0]
    return "interpret", Gpu(0, "emulated", 1 << 33, 1 << 33, 86, 4)


@pytest.fixture
def start(request):
    """`start(model, "reference" | "cpu" | "gpu")`"""
    with ExitStack() as stack:

        def create(model, where, tokens=vision.TokenRange(1, 128), threads=2):  # noqa: B008
            device, on = request.getfixturevalue("gpu_device") if where == "gpu" else (where, None)
            encoder = vision.start_encoder(model, tokens, device, threads, on)
            return stack.enter_context(closing(encoder))

        yield create
