import functools
from contextlib import ExitStack, closing

import pytest

from pintpot import vision
from pintpot.backends import gpu
from pintpot.formats.tower_file import open_mmproj
from pintpot.models.vision import load_vision
from pintpot.placement import Card
from tests.oracles.required import missing
from tools.tower_standin import write_mmproj


@pytest.fixture(scope="session")
def mmproj(tmp_path_factory):
    """`mmproj(type, **changes)`: a tiny tower's file. Shared: copy to change it."""

    @functools.cache
    def write(type="F16", **changes):
        return write_mmproj(tmp_path_factory.mktemp("tower") / "mmproj.gguf", type=type, **changes)

    return write


@pytest.fixture(scope="session")
def tiny_tower(mmproj):
    return lambda *type, **changes: load_vision(open_mmproj(mmproj(*type, **changes)))


@pytest.fixture
def gpu_device(request):
    """Triton's interpreter, or with --gpu the first card."""
    if problem := gpu.missing():
        missing(problem)
    if request.config.getoption("--gpu"):
        return "cuda", gpu.find_cards()[0]
    return "interpret", Card(0, "pretend", 1 << 33, 1 << 33, 86, 4)


@pytest.fixture
def start(request):
    """`start(model, "reference" | "cpu" | "gpu")`"""
    with ExitStack() as stack:

        def create(model, where, tokens=vision.TokenRange(1, 128), threads=2):  # noqa: B008
            device, card = (
                request.getfixturevalue("gpu_device") if where == "gpu" else (where, None)
            )
            tower = vision.start_tower(model, tokens, device, threads, card)
            return stack.enter_context(closing(tower))

        yield create
