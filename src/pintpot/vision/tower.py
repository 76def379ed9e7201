"""A vision tower on a running back end."""

import hashlib
from collections.abc import Generator
from dataclasses import replace

import numpy as np

from pintpot.errors import RequestError
from pintpot.models.vision import VisionModel
from pintpot.ops import Floats
from pintpot.placement import Card, Usage
from pintpot.tower_ops import Needs, TowerBackend
from pintpot.vision.decoding import DECODING_BYTES
from pintpot.vision.picture import Picture, TokenRange
from pintpot.vision.reader import ImageReader


class Tower:
    """Any thread may use `reader`. Other calls come from one thread at a time."""

    def __init__(self, model: VisionModel, tokens: TokenRange, backend: TowerBackend) -> None:
        self.model = model
        self.reader = ImageReader(tokens, model.token_side, _fingerprint(model))
        self._backend = backend
        self._started = 0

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
        for rows in self.model.forward(self._backend, picture.pixels()):  # noqa: B007
            yield None
            assert self._started == started, "another picture has taken the buffers"
        embeddings = self._backend.read(rows)
        if not np.isfinite(embeddings).all():
            raise RequestError(
                f"The vision tower gave NaN or infinity for this image, so {self.model.path} is "
                "probably damaged. Download it again."
            )
        yield embeddings

    def close(self) -> None:
        self._backend.close()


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
    from pintpot.backends.reference.tower import ReferenceTower

    return Tower(model, tokens, ReferenceTower())


def measure_tower(
    model: VisionModel, tokens: TokenRange, device: str, threads: int, card: Card | None = None
) -> tuple[Usage, Usage]:
    """The most that `start_tower` and the largest image take: in RAM, and on the card."""
    from pintpot.backends.reference.tower import measure

    needs = Needs(model)
    ram = measure(needs, tokens.most)
    return replace(ram, scratch=ram.scratch + DECODING_BYTES), Usage()
