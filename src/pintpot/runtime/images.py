"""From a conversation's images to the pictures in its prompt."""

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

MAX_IMAGES = 1000


def read_pictures(
    prompt: Prompt, media: Media, tower: vision.Tower, context: int | None = None
) -> list[vision.Picture]:
    """Stops early, with ContextOverflowError, if they are far too many for `context`."""
    if len(prompt.images) > MAX_IMAGES:
        raise RequestError(
            f"The messages hold {len(prompt.images):,} images, and the limit is {MAX_IMAGES:,}. "
            "Leave out the older ones."
        )
    pictures: list[vision.Picture] = []
    allowance, tokens = Allowance(), 0
    for done, (_, image) in enumerate(prompt.images):
        check_progress(tokens, done / len(prompt.images), context)
        try:
            pictures.append(tower.reader.read(media.read(image.source, allowance)))
        except RequestError as error:
            which = f"Image {done + 1} of {len(prompt.images)}: " * (len(prompt.images) > 1)
            raise RequestError(f"{which}{error}") from None
        tokens += pictures[-1].tokens
    return pictures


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
