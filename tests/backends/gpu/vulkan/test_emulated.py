"""Whole steps with real GPUs' subgroups and matrices, which lavapipe lacks, against the reference.

The emulator raises at any race, divergent barrier, or misaligned or stray access.
"""

import shutil
import subprocess
from dataclasses import replace
from functools import partial

import pytest

from pintpot.backends.gpu.selfcheck.models import RandomWeights
from pintpot.backends.gpu.vulkan import spirv
from pintpot.backends.gpu.vulkan.variants import Variant, Variants
from pintpot.backends.reference import ReferenceBackend
from pintpot.core.kv_codecs import CODECS
from pintpot.formats.quants import QUANT_TYPES
from tests.backends.gpu.executor import test_drafts, test_gpu_sampling
from tests.backends.gpu.steps import CAPACITY, HALF, errors, feed, span
from tests.backends.gpu.vulkan.spirv_emulator import device as emulator
from tests.backends.gpu.vulkan.spirv_emulator.module import Module, ShaderError
from tests.support import lavapipe
from tests.support.sample import sampled
from tools.building.shaders import SOURCES

full = pytest.mark.full

# The subgroup, the methods of the matvec, the GEMM and attention, and the matrices' M, N and K.
GPUS = {
    "RDNA3": (32, ("dot", "matrices", "matrices"), (16, 16, 16)),
    "RDNA3, wide": (64, ("dot", "matrices", "matrices"), (16, 16, 16)),
    "RDNA2": (64, ("dot", "dot", "floats"), None),
    "Apple": (32, ("floats", "floats", "floats"), None),
    "Xe2": (16, ("dot", "matrices", "matrices"), (8, 16, 16)),
    "Turing": (32, ("dot", "matrices", "matrices"), (16, 8, 8)),
}


@pytest.fixture
def kind():
    return "RDNA3"


@pytest.fixture
def emulate(start, validation_log, kind):
    width, methods, shape = GPUS[kind]
    variants = Variants(*(Variant(method, width) for method in (*methods, "floats")))
    return partial(start, platform=emulator.emulated(variants, shape))


def layer(mixer, quant=None, size=256):
    make = RandomWeights()
    own = make.attention(8, 1, size, True) if mixer == "attention" else make.delta_net(1, 2, 128)
    return make.model(own, quant)


@pytest.mark.parametrize("kind", sampled(GPUS, ["RDNA3"]))
@pytest.mark.parametrize("mixer", sampled(["attention", "delta"], ["attention"]))
def test_a_prompt_then_drafts_then_decode(compare, mixer, kind):
    compare(layer(mixer, "Q4_K"), [40, 3, 1])


@full
@pytest.mark.parametrize("kind", ["RDNA3", "RDNA3, wide"])
@pytest.mark.parametrize("pair", [("turbo8", "q8_0"), ("q5_0", "turbo4")], ids="/".join)
def test_a_quantised_cache_over_several_pages(compare, pair, kind):
    """The limit is that of `test_kv_codecs.py`."""
    limit = HALF + sum(CODECS[name].error for name in pair) ** 0.5 / 3
    capacity = replace(CAPACITY, key_codec=pair[0], value_codec=pair[1])
    compare(layer("attention"), [70, 3, 1], limit, capacity)


@full
@pytest.mark.parametrize("quant", QUANT_TYPES)
def test_each_quant_type(compare, quant):
    make = RandomWeights()
    model = make.model(make.delta_net(1, 1, 32))
    heads = {"embedding": make.tensor("F32", 259, 256), "head": make.tensor(quant, 259, 256)}
    compare(replace(model, **heads), [33, 1])


@full
def test_experts_in_ram_are_streamed_computed_and_cached(compare):
    compare(layer("attention", "Q4_K", 32), [290, 3, 1], cpu_moe=1, cache=250_000)


@full
@pytest.mark.parametrize("kind", ["RDNA3", "RDNA2"])
def test_a_window_sinks_and_biases(compare, kind):
    compare(RandomWeights().with_sinks(window=20), [140, 1])


@full
@pytest.mark.parametrize("kind", ["RDNA3", "RDNA2"])
def test_wide_heads_and_norms_after_each_block(compare, kind):
    compare(RandomWeights().with_post_norms(512, window=0), [40, 1])


@full
def test_snapshots_and_rewinds(emulate):
    model = layer("delta")
    found, expected = emulate(model, CAPACITY), ReferenceBackend(model, CAPACITY)
    found.step([span(0, 75, outputs=1, snapshots=((64, 3),)), span(0, 5, slot=1)])
    found.rewind(1, 2)
    found.copy_slot(3, 0)
    expected.step([span(0, 64, outputs=1), span(0, 3, slot=1)])
    spans = [span(64, 2), span(3, 1, slot=1)]
    assert errors(found.step(spans), expected.step(spans)).max() < HALF


@full
def test_the_mtp_layer(emulate, mtp_model):
    model = mtp_model()
    backends = emulate(model, CAPACITY), ReferenceBackend(model, CAPACITY)
    for each in backends:
        each.step([span(0, 40, outputs=1)])
        each.step([span(40, 3)])
        each.rewind(0, 1)
    assert errors(*(test_drafts.guesses(each, [span(42, 1)]) for each in backends)).max() < 3 * HALF


@full
@pytest.mark.parametrize("kind", ["RDNA3", "RDNA2"])
def test_sampling(emulate, kind):
    step = test_gpu_sampling.STEPS[0]
    test_gpu_sampling.test_each_output_gets_the_candidates_of_its_own_logits(emulate, step)


FAULTS = {  # a shader, a change to it, and what the emulator must say
    "barrier": ("matvec.glsl", "first, count);\n    barrier();", "first, count);", "a race in"),
    "fence": ("attention.comp", "    memoryBarrierBuffer();\n", "", "a race in global"),
    "divergence": (
        "matvec.glsl",
        "barrier();\n  uint own",
        "if (THREAD > 0) barrier(); uint own",
        "only some",
    ),
    "atomic": ("group_by_expert.comp", "  }\n  barrier();", "  }", "after an atomic"),
    "bounds": ("matvec.glsl", "spare[own * 64 +", "spare[own * 64 + 9999 +", "outside spare"),
}


@full
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught(emulate, monkeypatch, tmp_path, fault):
    name, old, new, message = FAULTS[fault]
    source = shutil.copytree(SOURCES, tmp_path / "shaders") / name
    assert source.read_text().count(old) == 1
    source.write_text(source.read_text().replace(old, new))

    def module(build):
        stem, _, macro = build.file.partition("-")
        line = [lavapipe.PREFIX / "bin/glslc", "--target-env=vulkan1.2", "-o", "-"]
        line += [source.with_name(f"{stem}.comp"), *[f"-D{macro.upper()}"] * bool(macro)]
        code = subprocess.run(line, capture_output=True, check=True).stdout
        return Module(spirv.Shader(code).specialised(dict(build.constants)))

    monkeypatch.setattr(emulator, "_module", module)
    with pytest.raises(ShaderError, match=message):
        feed(emulate(layer("attention", "Q4_K", 32), CAPACITY), [3, 40])
