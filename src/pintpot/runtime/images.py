"""From a conversation's images to the images in its prompt."""

import logging
from bisect import bisect_left
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np

from pintpot import engine, vision
from pintpot.chat.template.template import Prompt
from pintpot.chat.tokenizer.tokenizer import check_progress
from pintpot.errors import RequestError
from pintpot.vision.media import MediaBudget, MediaLoader

log = logging.getLogger(__name__)

MAX_IMAGES = 1000


def read_images(
    prompt: Prompt, media: MediaLoader, encoder: vision.VisionEncoder, context: int | None = None
) -> tuple[list[vision.PreparedImage], set[int]]:
    """The images, and the numbers of the history's images that cannot be read.

    Stops early, with ContextOverflowError, if they are far too many for `context`.
    """
    parts = [image for _, image in prompt.images]
    if (newest := sum(image.newest for image in parts)) > MAX_IMAGES:
        raise RequestError(
            f"The message holds {newest:,} images, and the limit is {MAX_IMAGES:,}. Send fewer."
        )
    # The history from its end, so that the oldest are the ones that the limits leave out.
    earlier = len(parts) - newest
    order = [*range(earlier, len(parts)), *reversed(range(earlier))][:MAX_IMAGES]
    images: dict[int, vision.PreparedImage] = {}
    allowance, tokens = MediaBudget(), 0
    for done, number in enumerate(order):
        check_progress(tokens, done / len(order), context)
        try:
            images[number] = encoder.reader.read(media.read(parts[number].source, allowance))
        except RequestError as error:
            which = f"Image {number + 1} of {len(parts)}: " * (len(parts) > 1)
            if parts[number].newest:
                raise RequestError(f"{which}{error}") from None
            log.info("an earlier image is left out. %s%s", which, error)
        else:
            tokens += images[number].tokens
    return [images[n] for n in sorted(images)], set(range(len(parts))) - images.keys()


def with_images(
    prompt: Prompt, images: list[vision.PreparedImage], encoder: vision.VisionEncoder
) -> tuple[Prompt, list[engine.PromptImage]]:
    """The prompt with each placeholder repeated for every token of its image."""
    places = [place for place, _ in prompt.images]
    added = [0, *accumulate(image.tokens - 1 for image in images)]
    repeats = np.ones(len(prompt.tokens), np.intp)
    placed = []
    for (place, part), before, image in zip(prompt.images, added[:-1], images, strict=True):
        repeats[place] = image.tokens
        embed = partial(encoder.encode_in_parts, image)
        grid = image.rows, image.columns
        placed.append(
            engine.PromptImage(place + before, *grid, image.digest, embed, part.unanswered)
        )
    boundaries = [each + added[bisect_left(places, each)] for each in prompt.boundaries]
    return replace(prompt, tokens=prompt.tokens.repeat(repeats), boundaries=boundaries), placed
