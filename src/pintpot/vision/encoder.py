"""A vision encoder on a running back end."""

import hashlib
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import replace

import numpy as np

from pintpot.backends.cpu import vision_program as cpu
from pintpot.core.ops import Floats
from pintpot.core.placement import Gpu, Usage
from pintpot.core.tensor import Tensor
from pintpot.core.vision_ops import VisionBackend, VisionSizes
from pintpot.errors import GpuVisionError, ModelError
from pintpot.models.families.qwen35_vision import VisionModel
from pintpot.vision.image import Pixels, PreparedImage, TokenRange
from pintpot.vision.image_file import DECODING_BYTES
from pintpot.vision.reader import ImageReader

GPU_TOLERANCE = 0.03
"""Both sides round to about eleven bits. A wrong kernel errs by far more."""

DECODING_PART_SECONDS = 0.02


class VisionEncoder:
    """Any thread may use `reader`. Other calls come from one thread at a time."""

    def __init__(self, model: VisionModel, tokens: TokenRange, backend: VisionBackend) -> None:
        self.model = model
        self.reader = ImageReader(tokens, model.token_side, _fingerprint(model))
        self._backend = backend
        self._started = 0
        self._decoder = ThreadPoolExecutor(1, "pintpot-images")

    def encode(self, image: PreparedImage) -> Floats:
        """[image.tokens, the language model's width]."""
        return next(part for part in self.encode_in_parts(image) if part is not None)

    def encode_in_parts(self, image: PreparedImage) -> Generator[Floats | None, None, None]:
        """None after each block, and then the embeddings: a large image takes a CPU many seconds.

        The caller may do other work between parts, or drop the rest. Starting on another image
        ends this one.
        """
        if image.tokens > self.reader.tokens.maximum:
            raise ValueError(f"The encoder has no room for an image of {image.tokens} tokens.")
        self._started = started = self._started + 1
        pixels = yield from self._decode(image)
        assert self._started == started, "another image has taken the buffers"
        for rows in self.model.forward(self._backend, pixels):  # noqa: B007
            yield None
            assert self._started == started, "another image has taken the buffers"
        embeddings = self._backend.read(rows)
        if not np.isfinite(embeddings).all():
            raise ModelError(
                f"The vision encoder gave NaN or infinity for this image, so {self.model.path} is "
                "probably damaged. Use another mmproj file."
            )
        yield embeddings

    def close(self) -> None:
        self._decoder.shutdown(cancel_futures=True)
        self._backend.close()

    def _decode(self, image: PreparedImage) -> Generator[None, None, Pixels]:
        """A large photo takes a second, and may have to wait for another request's."""
        decoding = self._decoder.submit(image.pixels)
        try:
            while wait([decoding], DECODING_PART_SECONDS).not_done:
                yield None
        finally:
            decoding.cancel()
        return decoding.result()


def _fingerprint(model: VisionModel) -> bytes:
    """Tells encoders apart, since a prefix cache on disk outlives a change of --mmproj."""
    digest = hashlib.sha256(model.mean.tobytes() + model.deviation.tobytes())
    for linear in VisionSizes(model).linears:
        digest.update(linear.weight.data[0].tobytes() + linear.bias.tobytes())
    return digest.digest()


def start_encoder(
    model: VisionModel, tokens: TokenRange, device: str, threads: int, gpu: Gpu | None = None
) -> VisionEncoder:
    """With a GPU, `device` says what drives it. Without, the encoder runs on the CPU."""
    if gpu:
        from pintpot.backends.gpu import platform_for
        from pintpot.backends.gpu.cuda.vision import GpuVisionBackend

        platform = platform_for(device)
        if not platform.emulated:
            check_gpu(model, gpu, device, threads)
        return VisionEncoder(model, tokens, GpuVisionBackend(model, tokens.maximum, gpu, platform))
    if device == "reference":
        from pintpot.backends.reference.vision_ops import ReferenceVisionBackend

        return VisionEncoder(model, tokens, ReferenceVisionBackend())
    backend = cpu.CpuVisionBackend(VisionSizes(model), tokens.maximum, threads)
    return VisionEncoder(model, tokens, backend)


def measure_encoder(
    model: VisionModel, tokens: TokenRange, device: str, threads: int, gpu: Gpu | None = None
) -> tuple[Usage, Usage]:
    """The most that `start_encoder` and the largest image take: in RAM, and on the GPU."""
    needs, vram = VisionSizes(model), Usage()
    if gpu:
        from pintpot.backends.gpu.cuda.vision import measure_vision

        ram, vram = measure_vision(needs, tokens.maximum)
    elif device == "reference":
        from pintpot.backends.reference import vision_ops as reference

        ram = reference.measure(needs, tokens.maximum)
    else:
        ram = cpu.measure(needs, tokens.maximum, threads)
    # Outside the back end: one input at a time, the angles and their halves, and the result.
    floats = needs.loaded_values + 2 * needs.rotation_values + needs.output.width
    pixels = 3 * 3 * model.token_side**2  # being encoded, last read, and being resized
    scratch = ram.scratch + tokens.maximum * (4 * floats + pixels) + DECODING_BYTES
    return Usage(ram.weights + model.copied_bytes, scratch=scratch), vram


def encoder_tensors(model: VisionModel) -> list[Tensor]:
    """The matrices, which the CPU reads where they lie."""
    return [linear.weight for linear in VisionSizes(model).linears]


def check_gpu(model: VisionModel, gpu: Gpu, device: str, threads: int) -> None:
    """One block against the CPU, so that a miscompiled kernel gives a message."""
    from pintpot.backends.gpu import platform_for
    from pintpot.backends.gpu.cuda.vision import GpuVisionBackend

    platform = platform_for(device)
    one_block, tokens = replace(model, blocks=model.blocks[:1]), TokenRange(35, 35)
    shape = 5 * model.token_side, 7 * model.token_side, 3
    image = PreparedImage(
        b"", 5, 7, lambda: np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    )
    with closing(start_encoder(one_block, tokens, "cpu", threads)) as encoder:
        expected = encoder.encode(image)
    backend = GpuVisionBackend(one_block, tokens.maximum, gpu, platform)
    with (
        platform.explaining_failure(),
        closing(VisionEncoder(one_block, tokens, backend)) as encoder,
    ):
        try:
            error = float(np.linalg.norm(encoder.encode(image) - expected))
        except ModelError:  # not a number, which the CPU's result was
            error = np.inf
    if error > GPU_TOLERANCE * np.linalg.norm(expected):
        raise GpuVisionError(
            f"{gpu.name} computes the vision encoder wrongly",
            f"{platform.advice}, or use --no-mmproj-offload.",
        )
