"""Pictures in a sequence: their keys in the cache, their positions, and their embeddings."""

import hashlib
import logging
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from pintpot.engine.pool import Ids
from pintpot.engine.request import Picture
from pintpot.errors import PintpotError, RequestError

log = logging.getLogger(__name__)

Embeddings = NDArray[np.float32]

KEPT_BYTES = 64 * 2**20
"""Of recent embeddings, for a picture that is read again: about four full-HD screenshots."""


class PictureError(Exception):
    """A picture gave no embeddings. Its cause says why."""


class Pictures:
    """Those of one sequence, in order."""

    def __init__(self, pictures: Iterable[Picture] = ()) -> None:
        self.all = sorted(pictures, key=lambda picture: picture.start)
        self._ends = [picture.end for picture in self.all]
        # A picture takes only as many positions as its longer side, so later ones lag the index.
        self._lags = [0]
        for picture in self.all:
            self._lags.append(self._lags[-1] + picture.tokens - max(picture.rows, picture.columns))

    @property
    def needed(self) -> int:
        return sum(picture.needed for picture in self.all)

    def check(self, prompt_length: int) -> None:
        if any(a.end > b.start for a, b in pairwise(self.all)):
            raise RequestError("Two pictures share tokens of the prompt. Give each its own.")
        if self.all and self._ends[-1] > prompt_length:
            raise RequestError(
                f"A picture ends at token {self._ends[-1]}, but the prompt has {prompt_length}."
            )

    def stamp(self, prompt: Ids) -> None:
        """Replace placeholders by negative numbers drawn from the pixels.

        So every tier of the cache tells pictures apart just as it does words.
        """
        for picture in self.all:
            noise = hashlib.shake_256(_identity(picture)).digest(4 * picture.tokens)
            prompt[picture.start : picture.end] = np.frombuffer(noise, "<i4") | np.int32(-(2**31))

    def within(self, start: int, end: int) -> list[Picture]:
        """Those that have a token in this range."""
        later = self.all[bisect_right(self._ends, start) :]
        return [picture for picture in later if picture.start < end]

    def across(self, index: int) -> Picture | None:
        """The one that a cut before this token would split."""
        return next((each for each in self.within(index, index + 1) if each.start < index), None)

    def positions(self, start: int, end: int) -> Ids | None:
        """[tokens, 3]: time, row and column. None where all three are the index."""
        if not self.all or end <= self.all[0].start:
            return None
        passed = bisect_right(self._ends, start)
        positions = np.empty((end - start, 3), np.int32)
        positions[:] = np.arange(start - self._lags[passed], end - self._lags[passed])[:, None]
        for number, picture in enumerate(self.within(start, end), passed):
            first, last = max(start, picture.start), min(end, picture.end)
            own = positions[first - start : last - start]
            row, column = np.divmod(np.arange(first, last) - picture.start, picture.columns)
            own[:] = picture.start - self._lags[number]
            own[:, 1] += row
            own[:, 2] += column
            positions[last - start :] -= self._lags[number + 1] - self._lags[number]
        return positions


class Gallery:
    """Encodes one picture at a time, and keeps the latest embeddings within a bound."""

    def __init__(self, limit_bytes: int = KEPT_BYTES) -> None:
        self._limit = limit_bytes
        self._kept: dict[bytes, Embeddings] = {}  # oldest first
        self._work: tuple[object, Iterator[Embeddings | None]] | None = None  # with its owner

    def advance(
        self, picture: Picture, owner: object, ahead: Iterable[Picture] = ()
    ) -> Embeddings | None:
        """Its embeddings, or None if they need another call. Raises PictureError.

        Those `ahead` of it in the prompt stay, or one picture too many would push each out in turn.
        """
        key = _identity(picture)
        if (embeddings := self._kept.pop(key, None)) is not None:
            self._kept[key] = embeddings
            return embeddings
        if not self._work:
            self._work = owner, _encode(picture)
        if self._work[0] is not owner or (embeddings := next(self._work[1])) is None:
            return None
        self._work = None
        if embeddings.nbytes <= self._limit:
            self._kept[key] = embeddings
            wanted = set(map(_identity, ahead)) - {key}
            while sum(each.nbytes for each in self._kept.values()) > self._limit:
                del self._kept[next(each for each in self._kept if each not in wanted)]
        return embeddings

    def abandon(self, owner: object) -> None:
        if self._work and self._work[0] is owner:
            self._work = None


def _identity(picture: Picture) -> bytes:
    return b"%d %d " % (picture.rows, picture.columns) + picture.digest


def _encode(picture: Picture) -> Iterator[Embeddings | None]:
    try:
        result = picture.embed()
        parts = result if isinstance(result, Iterator) else iter([result])
        while (part := next(parts)) is None:
            yield None
        embeddings = np.asarray(part, np.float32)
    except Exception as error:
        if not isinstance(error, PintpotError):
            log.exception("a picture could not be encoded")
        raise PictureError(f"An image could not be encoded: {error}") from error
    if embeddings.ndim != 2 or len(embeddings) != picture.tokens:
        raise PictureError(
            f"An image of {picture.tokens} tokens was encoded to the shape {embeddings.shape}."
        )
    if not np.isfinite([embeddings.min(), embeddings.max()]).all():
        raise PictureError(
            "An image's embeddings are not numbers, so the vision tower's file is probably "
            "damaged. Use another mmproj file."
        )
    yield embeddings
