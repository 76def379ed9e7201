"""Images in a sequence: their keys in the cache, their positions, and their embeddings."""

import hashlib
import logging
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from pintpot.engine.pool import Ids
from pintpot.engine.request import PromptImage
from pintpot.errors import PintpotError, RequestError

log = logging.getLogger(__name__)

Embeddings = NDArray[np.float32]

CACHE_BYTES = 64 * 2**20  # the embeddings of about four full-HD screenshots


class ImageError(Exception):
    """An image gave no embeddings. Its cause says why."""


class SequenceImages:
    """The images of one sequence, in order."""

    def __init__(self, images: Iterable[PromptImage] = ()) -> None:
        self.all = sorted(images, key=lambda image: image.start)
        self._ends = [image.end for image in self.all]
        # An image takes only as many positions as its longer side, so later ones lag the index.
        self._lags = [0]
        for image in self.all:
            self._lags.append(self._lags[-1] + image.tokens - max(image.rows, image.columns))

    @property
    def needed(self) -> int:
        return sum(image.needed for image in self.all)

    def check(self, prompt_length: int) -> None:
        if any(a.end > b.start for a, b in pairwise(self.all)):
            raise RequestError("Two images share tokens of the prompt. Give each its own.")
        if self.all and self._ends[-1] > prompt_length:
            raise RequestError(
                f"An image ends at token {self._ends[-1]}, but the prompt has {prompt_length}."
            )

    def hash_into(self, prompt: Ids) -> None:
        """Replace placeholders by negative numbers drawn from the pixels.

        So the prefix cache tells images apart just as it does other tokens.
        """
        for image in self.all:
            hashed = hashlib.shake_256(_identity(image)).digest(4 * image.tokens)
            prompt[image.start : image.end] = np.frombuffer(hashed, "<i4") | np.int32(-(2**31))

    def within(self, start: int, end: int) -> list[PromptImage]:
        """Those that have a token in this range."""
        later = self.all[bisect_right(self._ends, start) :]
        return [image for image in later if image.start < end]

    def across(self, index: int) -> PromptImage | None:
        """The one that a cut before this token would split."""
        return next((each for each in self.within(index, index + 1) if each.start < index), None)

    def positions(self, start: int, end: int) -> Ids | None:
        """[tokens, 3]: time, row and column. None where all three are the index."""
        if not self.all or end <= self.all[0].start:
            return None
        passed = bisect_right(self._ends, start)
        positions = np.empty((end - start, 3), np.int32)
        positions[:] = np.arange(start - self._lags[passed], end - self._lags[passed])[:, None]
        for number, image in enumerate(self.within(start, end), passed):
            first, last = max(start, image.start), min(end, image.end)
            own = positions[first - start : last - start]
            row, column = np.divmod(np.arange(first, last) - image.start, image.columns)
            own[:] = image.start - self._lags[number]
            own[:, 1] += row
            own[:, 2] += column
            positions[last - start :] -= self._lags[number + 1] - self._lags[number]
        return positions


class EmbeddingCache:
    """Encodes one image at a time, and keeps the most recently used embeddings."""

    def __init__(self, limit_bytes: int = CACHE_BYTES) -> None:
        self._limit = limit_bytes
        self._cached: dict[bytes, Embeddings] = {}  # oldest first
        self._work: tuple[object, Iterator[Embeddings | None]] | None = None  # with its owner

    def get(
        self, image: PromptImage, owner: object, ahead: Iterable[PromptImage] = ()
    ) -> Embeddings | None:
        """Its embeddings, or None if they need another call. Raises ImageError.

        Those `ahead` of it in the prompt stay, or one image too many would push each out in turn.
        """
        key = _identity(image)
        if (embeddings := self._cached.pop(key, None)) is not None:
            self._cached[key] = embeddings
            return embeddings
        if not self._work:
            self._work = owner, _encode(image)
        if self._work[0] is not owner or (embeddings := next(self._work[1])) is None:
            return None
        self._work = None
        if embeddings.nbytes <= self._limit:
            self._cached[key] = embeddings
            wanted = set(map(_identity, ahead)) - {key}
            while sum(each.nbytes for each in self._cached.values()) > self._limit:
                del self._cached[next(each for each in self._cached if each not in wanted)]
        return embeddings

    def abandon(self, owner: object) -> None:
        if self._work and self._work[0] is owner:
            self._work = None


def _identity(image: PromptImage) -> bytes:
    return b"%d %d " % (image.rows, image.columns) + image.digest


def _encode(image: PromptImage) -> Iterator[Embeddings | None]:
    try:
        result = image.embed()
        parts = result if isinstance(result, Iterator) else iter([result])
        while (part := next(parts)) is None:
            yield None
        embeddings = np.asarray(part, np.float32)
    except Exception as error:
        if not isinstance(error, PintpotError):
            log.exception("an image could not be encoded")
        raise ImageError(f"An image could not be encoded: {error}") from error
    if embeddings.ndim != 2 or len(embeddings) != image.tokens:
        raise ImageError(
            f"An image of {image.tokens} tokens was encoded to the shape {embeddings.shape}."
        )
    if not np.isfinite([embeddings.min(), embeddings.max()]).all():
        raise ImageError(
            "An image's embeddings are not numbers, so the vision encoder's file is probably "
            "damaged. Use another mmproj file."
        )
    yield embeddings
