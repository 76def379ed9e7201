"""From a conversation's images to the pictures in its prompt."""

import logging
from bisect import bisect_left
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np

from pintpot import engine, vision
from pintpot.chat import Prompt
from pintpot.chat.tokenizer import check_progress
from pintpot.errors import RequestError
from pintpot.runtime.media import Allowance, Media

log = logging.getLogger(__name__)

MAX_IMAGES = 1000


def read_pictures(
    prompt: Prompt, media: Media, tower: vision.Tower, context: int | None = None
) -> tuple[list[vision.Picture], set[int]]:
    """The pictures, and the numbers of the history's images that cannot be read.

    Stops early, with ContextOverflowError, if they are far too many for `context`.
    """
    images = [image for _, image in prompt.images]
    if (newest := sum(image.newest for image in images)) > MAX_IMAGES:
        raise RequestError(
            f"The message holds {newest:,} images, and the limit is {MAX_IMAGES:,}. Send fewer."
        )
    # The history from its end, so that the oldest are the ones that the limits leave out.
    earlier = len(images) - newest
    order = [*range(earlier, len(images)), *reversed(range(earlier))][:MAX_IMAGES]
    pictures: dict[int, vision.Picture] = {}
    allowance, tokens = Allowance(), 0
    for done, number in enumerate(order):
        check_progress(tokens, done / len(order), context)
        try:
            pictures[number] = tower.reader.read(media.read(images[number].source, allowance))
        except RequestError as error:
            which = f"Image {number + 1} of {len(images)}: " * (len(images) > 1)
            if images[number].newest:
                raise RequestError(f"{which}{error}") from None
            log.info("an earlier image is left out. %s%s", which, error)
        else:
            tokens += pictures[number].tokens
    return [pictures[n] for n in sorted(pictures)], set(range(len(images))) - pictures.keys()


def with_pictures(
    prompt: Prompt, pictures: list[vision.Picture], tower: vision.Tower
) -> tuple[Prompt, list[engine.Picture]]:
    """The prompt with each placeholder repeated for every token of its picture."""
    places = [place for place, _ in prompt.images]
    added = [0, *accumulate(picture.tokens - 1 for picture in pictures)]
    repeats = np.ones(len(prompt.tokens), np.intp)
    placed = []
    for (place, image), before, picture in zip(prompt.images, added[:-1], pictures, strict=True):
        repeats[place] = picture.tokens
        embed = partial(tower.encode_in_parts, picture)
        grid = picture.rows, picture.columns
        placed.append(
            engine.Picture(place + before, *grid, picture.digest, embed, image.unanswered)
        )
    boundaries = [each + added[bisect_left(places, each)] for each in prompt.boundaries]
    return replace(prompt, tokens=prompt.tokens.repeat(repeats), boundaries=boundaries), placed
