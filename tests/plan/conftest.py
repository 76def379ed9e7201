import functools
import tempfile
from dataclasses import replace
from unittest import mock

import pytest
from gguf import GGMLQuantizationType as T

from pintpot.loader import load_model, open_headers
from pintpot.options import Options
from pintpot.plan.hardware.host import Hardware
from pintpot.plan.planner import profile_model, this_machine
from pintpot.plan.solve import find_fit
from pintpot.plan.vision_memory import reserve_from_headers
from tools import standin as tool

GIB = 2**30
DESKTOP = Hardware(8, 64 * GIB)
IMAGES = ("mmproj", "no_mmproj", "image_max_tokens")
ANY_GPU = {"index": 0, "name": "", "total_bytes": 0, "free_bytes": 0}


def apex_quality_types(mix, rng, listed):
    """The published recipe, which gives the outer layers wider experts."""

    def kind(tensor):
        if tensor.role in (tool.GATE_UP, tool.DOWN):
            layer = int(tensor.name.split(".")[1])
            return {0: T.Q6_K, 1: T.Q5_K}.get(min(layer, 39 - layer) // 5, T.IQ4_XS)
        return T.F32 if tensor.role is None else T.Q8_0 if "shexp" in tensor.name else T.Q6_K

    return [kind(tensor) for tensor in listed]


@pytest.fixture(scope="session")
def apex_quality(tmp_path_factory):
    with mock.patch.object(tool, "types", apex_quality_types):
        path = tmp_path_factory.mktemp("apex") / "quality.gguf"
        return tool.write(path, "full", "apex_quality", sparse=True)


@pytest.fixture(scope="session")
def published(standin, apex_quality):
    """`published(name)`: a sparse file of that mix, at full size.

    UD-Q3_K_XL's types are inferred from its neighbours'.
    """

    def find(name):
        with mock.patch.dict(tool.MIXES, ud_q3_k_xl=(T.IQ3_XXS, T.IQ4_XS, T.Q8_0, T.Q6_K)):
            mix, mtp = name.removesuffix("_mtp"), {"mtp": True} if name.endswith("_mtp") else {}
            return (
                apex_quality if mix == "apex_quality" else standin("full", mix, sparse=True, **mtp)
            )

    return find


@pytest.fixture
def own_rates(tmp_path, monkeypatch):
    """No other process shares the file of this machine's measured rates."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture(scope="session")
def full(standin):
    return standin("full", "ud_iq4_xs", sparse=True)


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    path = tmp_path_factory.mktemp("encoder") / "mmproj-F16.gguf"
    with path.open("wb") as file:
        file.truncate(899_283_584)
    return str(path)


@pytest.fixture(scope="session")
def plan():
    """`plan(path, vram=[GiB], ram=GiB, **settings)`, on eight cores with RAM of 50 GB/s.

    `hardware` is the machine itself, whose RAM counts with `ram=None`.
    """

    @functools.cache
    def profile_of(path, spec_type, *images):
        checkpoint = open_headers(path)
        settings = Options.of(
            str(path), spec_type=spec_type, **dict(zip(IMAGES, images, strict=True))
        )
        model = load_model(checkpoint)
        profile = profile_model(settings, checkpoint, model, 8)
        return cached(profile)._replace(
            encoder=reserve_from_headers(settings, checkpoint, model.hidden_size, 8).peak,
            with_mtp=profile.with_mtp and cached(profile.with_mtp),
        )

    def cached(profile):
        measure = functools.cache(profile.measure)

        def measure_once(capacity, placement):
            if placement:  # a GPU's size and name do not change what is put on it
                shares = (replace(s, gpu=replace(s.gpu, **ANY_GPU)) for s in placement.shares)
                placement = replace(placement, shares=tuple(shares))
            return measure(capacity, placement)

        return profile._replace(measure=measure_once)

    def make(
        path, vram=(0,), ram=64, hardware=DESKTOP, bandwidth=50e9, multiply_rate=51e9, **fields
    ):
        vram = vram and tuple(int(size * GIB) for size in vram)
        settings = Options.of(str(path), vram=vram, ram=ram and int(ram * GIB), **fields)
        machine = this_machine(settings, imagined=True, hardware=hardware)
        images = (getattr(settings.vision, name) for name in IMAGES)
        profile = profile_of(path, settings.speculation.spec_type, *images)
        return find_fit(settings, profile, machine, bandwidth, multiply_rate)

    return make
