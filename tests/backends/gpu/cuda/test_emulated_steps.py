"""Whole steps through the compiled PTX, with a GPU's own tiles, against the reference.

The emulator raises at any misaligned access, stray address, divergent barrier or race.
"""

import ast
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from pintpot import vision
from pintpot.backends.drafting import DraftingBackend
from pintpot.backends.gpu.cuda import kernels
from pintpot.backends.gpu.cuda.tiling import Tiling
from pintpot.backends.gpu.cuda.vision import GpuVisionBackend
from pintpot.backends.gpu.executor.batch import StepShape
from pintpot.backends.gpu.selfcheck.models import RandomWeights
from pintpot.backends.reference import ReferenceBackend
from pintpot.core.candidates import GUESS, Selection
from pintpot.core.kv_codecs import CODECS
from pintpot.core.ops import Experts, SharedExpert
from pintpot.core.step import Capacity
from pintpot.errors import GpuStartError
from pintpot.formats.mmproj import open_mmproj
from pintpot.formats.quants import QUANT_TYPES
from pintpot.models.families.qwen35_vision import load_vision
from pintpot.vision.encoder import VisionEncoder
from tests.backends.gpu.cuda.ptx_emulator.device import PtxDevice, platform_of
from tests.backends.gpu.cuda.ptx_emulator.program import KernelError
from tests.backends.gpu.cuda.test_compiled import NVIDIA, faults, kernels_of
from tests.backends.gpu.cuda.test_kv_codecs import PAIRS
from tests.backends.gpu.executor.test_drafts import guesses
from tests.backends.gpu.executor.test_gpu_sampling import RULES, assert_same
from tests.backends.gpu.steps import CAPACITY, HALF, errors, feed, span
from tests.support.sampling_backend import expected_candidates
from tests.vision.images import random_image, worst_error
from tools.vision_standin import write_mmproj

pytestmark = pytest.mark.cuda
full = pytest.mark.full
TILING = Tiling(82, dequant_from=64)

# The kernels that each test must run. Between them, they are all that there are.
MUST_RUN = {
    "decode": {"operands.norm", "matvec.matvec", "operands.glu", "fused.run"},
    "attention": {"attention.rope_and_cache", "attention.attend", "attention.merge_splits"},
    "delta": {"delta_net.delta_steps", "delta_net.finish_steps"},
    "chunks": {
        f"delta_chunks.{name}"
        for name in ("convolve_span", "prepare_chunks", "scan_chunks", "finish_chunks")
    },
    "experts": {"experts.route", "experts.expert_matvec", "experts.add_choices", "repack.repack"},
    "drafts": {"experts.link_choices"},
    "prefill": {"gemm.gemm", "gemm.unpack_matrix", "gemm.grouped_gemm", "experts.group_by_expert"},
    "rotation": {"operands.rotate"},
    "window": {"windows.keep_window"},
    "post norms": {"rows.clear", "rows.add_norm", "rows.soft_cap"},
    "mtp": {"mtp.shift_states", "mtp.keep_states", "mtp.join_norms", "sampling.likeliest"},
    "outputs": {"rows.gather_rows"},
    "sampling": {"sampling.block_maxima", "sampling.pick", "sampling.look_up"},
    "bandwidth": {"operands.read_bandwidth"},
    "vision": {"vit.attend", "vit.gemm", "vit.layer_norm", "vit.rotate", "vit.to_halves"},
}


@full
def test_these_tests_run_every_kernel():
    """A kernel is a function that no other one uses."""
    defined, used = set(), set()
    for path in Path(kernels.__file__).parent.glob("*.py"):
        for function in ast.parse(path.read_text()).body:
            if isinstance(function, ast.FunctionDef):
                defined.add((path.stem, function.name))
                calls = (node.func for node in ast.walk(function) if isinstance(node, ast.Call))
                used |= {call.id for call in calls if isinstance(call, ast.Name)}
    roots = {f"{module}.{name}" for module, name in defined if name not in used}
    assert roots - set().union(*MUST_RUN.values()) == set()


def assert_ran(emulator, *groups):
    ran = {part.name for kernel in emulator.launched for part in kernel.parts or [kernel]}
    ran |= {"fused.run" for kernel in emulator.launched if len(kernel.parts) > 1}
    assert set().union(*(MUST_RUN[group] for group in groups)) - ran == set()


@pytest.fixture
def arch():
    return 86


@pytest.fixture
def emulator(device, arch):
    if device == "cuda":
        pytest.skip("a GPU runs the PTX itself")
    return PtxDevice(arch)


@pytest.fixture
def emulate(start, emulator):
    return lambda model, capacity=CAPACITY, **options: start(
        model, capacity, tiling=TILING, platform=platform_of(emulator), **options
    )


def layer(kind, quant=None):
    make = RandomWeights()
    mixer = make.attention(4, 2, 64, True) if kind == "attention" else make.delta_net(1, 2, 128)
    model = make.model(mixer, quant)
    return replace(model, output=make.tensor("F32", *model.output.shape))  # so the mixer counts


def test_a_dense_layer_decodes(compare, emulator):
    make = RandomWeights()
    compare(make.model(make.delta_net(1, 2, 32)), [1, 1], HALF)
    assert_ran(emulator, "decode", "delta")


@full
@pytest.mark.parametrize("arch", [86, 120])
@pytest.mark.parametrize(("kind", "quant"), [("attention", "Q4_K"), ("delta", "IQ3_S")])
def test_decoding_and_checking_drafts(compare, emulator, kind, quant):
    """On sm_120, launches overlap."""
    compare(layer(kind, quant), [3, 1, 1])
    assert_ran(emulator, "decode", "experts", "drafts", kind)


@full
@pytest.mark.parametrize(("kind", "quant"), [("attention", "Q4_K"), ("delta", "IQ3_S")])
def test_prefill_and_then_nine_to_32_rows(compare, emulator, kind, quant):
    compare(layer(kind, quant), [90, 40, 20, 1])
    assert_ran(emulator, "prefill", "drafts", "chunks" if kind == "delta" else kind)


@full
def test_a_wait_for_too_few_programs_is_caught(emulate, emulator, monkeypatch):
    """A counter that starts at 1 lets a part go on while one program of the last is unfinished."""
    backend = emulate(layer("delta", "IQ3_S"))
    launch = emulator.launch

    def counting_from_one(command, values, early):
        call, one = launch(command, values, early), np.ones(1, np.int32)
        if not command.kernel.name.startswith("operands.norm+"):
            return call
        return lambda: (emulator.copy(values["counters"], one.ctypes.data, 4, "compute")(), call())

    monkeypatch.setattr(emulator, "launch", counting_from_one)
    with pytest.raises(KernelError, match=r"operands\.norm\+.*a race between blocks"):
        feed(backend, [3])


@full
def test_a_layer_as_wide_as_the_real_models(compare, emulator):
    """Its rows fill the tiles, with up to eight warps. It uses every expert, so no tie counts."""
    make, width = RandomWeights(), 2048
    shared = SharedExpert(make.tensor("F32", 1, width), make.block("Q8_0", gain=1, hidden=width))
    routed = make.block("IQ4_XS", 4, gain=2, hidden=width)
    model = replace(
        make.model(make.attention(16, 2, 256, False)),
        inputs=[make.tensor("Q4_0", height, width) for height in (4096, 512, 512)],
        output=make.tensor("Q4_0", width, 4096),
        feed_forward=Experts(make.tensor("F32", 4, width), 4, routed, shared),
        head=make.tensor("Q6_K", 256, width),
        embedding=make.tensor("F32", 256, width),
        norm=make.norm(width),
    )
    compare(model, [1, 1])
    assert_ran(emulator, "decode", "experts", "attention")


@full
def test_experts_in_ram_are_streamed_computed_and_cached(compare, emulator):
    compare(layer("attention", "Q4_K"), [290, 3, 1], cpu_moe=1, cache=250_000)
    assert_ran(emulator, "experts", "drafts", "prefill")


@full
def test_rotated_experts(compare, emulator):
    compare(layer("attention", "TQ4_1S"), [40, 1])
    assert_ran(emulator, "rotation")


@full
@pytest.mark.parametrize("quant", QUANT_TYPES)
def test_each_quant_type(compare, quant):
    head = RandomWeights().tensor(quant, 256, 256)
    compare(replace(layer("attention"), head=head), [40, 1])


@full
@pytest.mark.parametrize("pair", PAIRS, ids="/".join)
def test_a_quantised_cache(compare, pair):
    """The limit is that of `test_kv_codecs.py`."""
    limit = HALF + sum(CODECS[name].error for name in pair) ** 0.5 / 3
    capacity = replace(CAPACITY, key_codec=pair[0], value_codec=pair[1])
    compare(layer("attention"), [90, 1], limit, capacity)


@full
def test_a_product_that_triton_would_miscompile_is_refused(emulator):
    """With one-byte scales and 16 keys at a time, half of the values would come out doubled."""
    capacity, shape = Capacity(4, 1, 128, 1, 128, "f16", "turbo4"), StepShape(128, 128, 0, 2, 1)
    planned = kernels_of(layer("attention"), capacity, NVIDIA[0], shapes=[shape])
    (kernel,) = [each for each in planned if each.name == "attention.attend"]
    assert faults([kernel], NVIDIA[0]) == []
    shallow = kernel._replace(constants=tuple((dict(kernel.constants) | {"KEYS": 16}).items()))
    with pytest.raises(GpuStartError, match="too shallow"):
        emulator.load([shallow])


@full
def test_a_window_sinks_and_biases(compare, emulator):
    compare(RandomWeights().with_sinks(window=20), [200, 1])
    assert_ran(emulator, "window")


@full
def test_wide_heads_and_norms_after_each_block(compare, emulator):
    compare(RandomWeights().with_post_norms(512, window=0), [40, 1])
    assert_ran(emulator, "post norms")


@full
def test_the_mtp_layer(emulate, emulator, mtp_model):
    model = mtp_model("tiny")
    backend, reference = emulate(model), ReferenceBackend(model, CAPACITY)
    for each in (backend, reference):
        each.step([span(0, 40, outputs=1)])
        each.step([span(40, 3)])
        each.rewind(0, 1)
    assert errors(*(guesses(each, [span(42, 1)]) for each in (backend, reference))).max() < 3 * HALF
    step = [span(42, 1)], backend.last_hidden(0)[None].copy(), False
    found, expected = backend.mtp_predict(*step), DraftingBackend.mtp_predict(backend, *step)
    np.testing.assert_allclose(found[1], expected[1], rtol=1e-5)
    assert_ran(emulator, "mtp", "outputs")


@full
def test_sampling_and_a_step_that_starts_from_its_guesses(emulate, emulator):
    """The reference takes the same tokens, and the candidates are those of the GPU's logits."""
    model = layer("attention")
    model.embedding = RandomWeights().tensor("Q8_0", 256, 256)
    backend, reference = emulate(model), ReferenceBackend(model, CAPACITY)
    assert backend.enable_overlap()
    guess, history = 0, [9, 9, 3, 7, 1]
    for at, selection in enumerate(Selection(RULES, history + h, 4, 0.7) for h in ([], [GUESS])):
        given = span(at, 1)
        (found,) = backend.queue([given], [selection], follows=bool(at))()
        adjusted = found.read_row().copy()
        taken = replace(given, tokens=np.array([guess], np.int32)) if at else given
        (row,) = backend.step([taken]).copy() if at else emulate(model).step([taken])
        assert errors(row[None], reference.step([taken])).max() < HALF
        expected = expected_candidates(row, selection, guess=guess)
        assert_same(found._replace(read_row=adjusted.copy), expected)
        guess = found.guess
    assert_ran(emulator, "sampling")


@full
def test_measuring_the_bandwidth(emulate, emulator):
    (stage,) = emulate(layer("attention"))._stages
    stage.memory.run(stage.plan.kernel_set.read_weights(stage.plan.arena_bytes()["weights"]))
    assert_ran(emulator, "bandwidth")


@full
def test_the_vision_encoder(emulator, gpu_info, tmp_path):
    model = load_vision(open_mmproj(write_mmproj(tmp_path / "mmproj.gguf", type="BF16", depth=1)))
    tokens, image = vision.TokenRange(1, 35), random_image(5, 7)
    backend = GpuVisionBackend(model, tokens.maximum, gpu_info, platform_of(emulator))
    with (
        closing(VisionEncoder(model, tokens, backend)) as encoder,
        closing(vision.start_encoder(model, tokens, "reference", 1)) as reference,
    ):
        assert worst_error(encoder.encode(image), reference.encode(image)) < HALF
    assert_ran(emulator, "vision")
