"""What the compiler makes of the encoder's kernels, for GPUs that are not at hand."""

import pytest

from pintpot.backends.gpu.cuda.vision import VisionLayout, vision_kernels
from pintpot.core.vision_ops import VisionSizes
from tests.backends.gpu.cuda.test_compiled import NVIDIA, TARGETS, faults

pytestmark = pytest.mark.usefixtures("gpu_device")


@pytest.fixture
def kernels(tiny_encoder):
    """The real encoder's, since they depend on its width and heads and on no other size."""
    real = {"hidden_size": 1152, "num_heads": 16, "depth": 1, "spatial_merge_size": 1}
    models = [tiny_encoder(type, **real) for type in ("BF16", "Q8_0")]
    return {
        kernel
        for model in models
        for kernel in vision_kernels(model, VisionLayout(VisionSizes(model), 64))
    }


def test_attention_and_a_product_fit_a_gpu(kernels):
    sample = [k for k in kernels if k.name == "vit.attend" or ("THEN", "add") in k.constants]
    assert len(sample) == 2
    assert faults(sample, NVIDIA[0]) == []


@pytest.mark.full
@pytest.mark.parametrize("target", TARGETS, ids=lambda target: str(target.arch))
def test_each_kernel_fits_each_gpu(kernels, target):
    assert len(kernels) == 10
    assert faults(kernels, target) == []
