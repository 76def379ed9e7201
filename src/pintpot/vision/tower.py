"""A vision tower on a running back end."""

import hashlib
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import replace

import numpy as np

from pintpot.errors import ModelError, SettingsError
from pintpot.formats.checkpoint import Tensor
from pintpot.models.vision import VisionModel
from pintpot.ops import Floats
from pintpot.placement import Card, Usage
from pintpot.tower_ops import Needs, TowerBackend
from pintpot.vision.image_file import DECODING_BYTES
from pintpot.vision.picture import Picture, Pixels, TokenRange
from pintpot.vision.reader import ImageReader

CARD_TOLERANCE = 0.03
"""Both sides round to about eleven bits. A wrong kernel errs by far more."""

DECODING_PART_SECONDS = 0.02


class Tower:
    """Any thread may use `reader`. Other calls come from one thread at a time."""

    def __init__(self, model: VisionModel, tokens: TokenRange, backend: TowerBackend) -> None:
        self.model = model
        self.reader = ImageReader(tokens, model.token_side, _fingerprint(model))
        self._backend = backend
        self._started = 0
        self._decoder = ThreadPoolExecutor(1, "pintpot-images")

    def encode(self, picture: Picture) -> Floats:
        """[picture.tokens, the language model's width]."""
        return next(part for part in self.encode_in_parts(picture) if part is not None)

    def encode_in_parts(self, picture: Picture) -> Generator[Floats | None, None, None]:
        """None after each block, and then the embeddings: a large image takes a CPU many seconds.

        The caller may do other work between parts, or drop the rest. Starting on another picture
        ends this one.
        """
        if picture.tokens > self.reader.tokens.most:
            raise ValueError(f"The tower has no room for a picture of {picture.tokens} tokens.")
        self._started = started = self._started + 1
        pixels = yield from self._decode(picture)
        assert self._started == started, "another picture has taken the buffers"
        for rows in self.model.forward(self._backend, pixels):  # noqa: B007
            yield None
            assert self._started == started, "another picture has taken the buffers"
        embeddings = self._backend.read(rows)
        if not np.isfinite(embeddings).all():
            raise ModelError(
                f"The vision tower gave NaN or infinity for this image, so {self.model.path} is "
                "probably damaged. Use another mmproj file."
            )
        yield embeddings

    def close(self) -> None:
        self._decoder.shutdown(cancel_futures=True)
        self._backend.close()

    def _decode(self, picture: Picture) -> Generator[None, None, Pixels]:
        """A large photo takes a second, and may have to wait for another request's."""
        decoding = self._decoder.submit(picture.pixels)
        try:
            while wait([decoding], DECODING_PART_SECONDS).not_done:
                yield None
        finally:
            decoding.cancel()
        return decoding.result()


def _fingerprint(model: VisionModel) -> bytes:
    """Tells towers apart, since a prefix cache on disk outlives a change of --mmproj."""
    digest = hashlib.sha256(model.mean.tobytes() + model.deviation.tobytes())
    for linear in Needs(model).linears:
        digest.update(linear.weight.data[0].tobytes() + linear.bias.tobytes())
    return digest.digest()


def start_tower(
    model: VisionModel, tokens: TokenRange, device: str, threads: int, card: Card | None = None
) -> Tower:
    """With a card, `device` is cuda or interpret. Without, the tower runs on the CPU."""
    if card:
        from pintpot.backends.gpu.tower import GpuTower

        if device == "cuda":
            check_card(model, card, device, threads)
        return Tower(model, tokens, GpuTower(model, tokens.most, card, device))
    if device == "reference":
        from pintpot.backends.reference.tower import ReferenceTower

        return Tower(model, tokens, ReferenceTower())
    from pintpot.backends.cpu.tower import CpuTower

    return Tower(model, tokens, CpuTower(Needs(model), tokens.most, threads))


def measure_tower(
    model: VisionModel, tokens: TokenRange, device: str, threads: int, card: Card | None = None
) -> tuple[Usage, Usage]:
    """The most that `start_tower` and the largest image take: in RAM, and on the card."""
    needs, vram = Needs(model), Usage()
    if card:
        from pintpot.backends.gpu import tower as gpu

        ram, vram = gpu.measure(needs, tokens.most)
    elif device == "reference":
        from pintpot.backends.reference import tower as reference

        ram = reference.measure(needs, tokens.most)
    else:
        from pintpot.backends.cpu import tower as cpu

        ram = cpu.measure(needs, tokens.most, threads)
    # Outside the back end: one input at a time, the angles and their halves, and the result.
    floats = needs.loaded_values + 2 * needs.rotation_values + needs.output.width
    pixels = 3 * 3 * model.token_side**2  # being encoded, last read, and being resized
    scratch = ram.scratch + tokens.most * (4 * floats + pixels) + DECODING_BYTES
    return Usage(ram.weights + model.copied_bytes, scratch=scratch), vram


def tower_tensors(model: VisionModel) -> list[Tensor]:
    """The matrices, which the CPU reads where they lie."""
    return [linear.weight for linear in Needs(model).linears]


def check_card(model: VisionModel, card: Card, device: str, threads: int) -> None:
    """One block against the CPU, so that a miscompiled kernel gives a message."""
    from pintpot.backends.gpu.tower import GpuTower

    excerpt, tokens = replace(model, blocks=model.blocks[:1]), TokenRange(35, 35)
    shape = 5 * model.token_side, 7 * model.token_side, 3
    picture = Picture(
        b"", 5, 7, lambda: np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    )
    with closing(start_tower(excerpt, tokens, "cpu", threads)) as tower:
        expected = tower.encode(picture)
    with closing(Tower(excerpt, tokens, GpuTower(excerpt, tokens.most, card, device))) as tower:
        error = np.linalg.norm(tower.encode(picture) - expected)
    if error > CARD_TOLERANCE * np.linalg.norm(expected):
        raise SettingsError(
            f"{card.name} computes the vision tower wrongly. Update the NVIDIA driver, or use "
            "--no-mmproj-offload."
        )
