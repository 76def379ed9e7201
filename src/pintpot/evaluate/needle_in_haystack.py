"""Needle recall: can the model give back a number that was stated once, far back?

One haystack holds a needle at every depth, so a long context is read once and not once for each.
A needle is recalled if greedy decoding would give all of its digits.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pintpot.chat import Tokenizer
from pintpot.errors import SettingsError
from pintpot.evaluate.estimates import Estimate, proportion
from pintpot.evaluate.scorer import Scorer

DEPTHS = (0, 25, 50, 75, 100)  # percent of the way through the text

_OWNERS = "baker captain dentist farmer geologist judge librarian mechanic painter tailor"
_WHO = "A traveller,The miller,An old dog,The choir,A young heron,The postman,Her cousin,The crew"
_DID = "waited,slept,sang,wandered,rested,worked,shivered,stopped"
_WHERE = "by the river,in the orchard,near the bridge,on the hill,at the market,under the elms"
_WHEN = "all morning,until dusk,for a while,before the rain,after supper,in the spring"


@dataclass(frozen=True)
class Recall:
    length: int
    overall: Estimate
    by_depth: dict[int, Estimate]


def measure(
    scorer: Scorer, tokenizer: Tokenizer, length: int, trials: int, progress: Callable[[str], None]
) -> Recall:
    hits = dict.fromkeys(DEPTHS, 0)
    for trial in range(trials):
        progress(f"needles in {length:,} tokens, trial {trial + 1} of {trials}")
        haystack, questions = build(tokenizer, length, seed=trial)
        texts = [np.array(haystack + asked + answer, np.int32) for asked, answer in questions]
        endings = scorer.score_endings(texts, len(haystack))
        for depth, (_, answer), blocks in zip(DEPTHS, questions, endings, strict=True):
            top1 = np.concatenate([block.log_probs.argmax(1) for block in blocks])
            hits[depth] += top1[-len(answer) :].tolist() == answer
    overall = proportion(sum(hits.values()), trials * len(DEPTHS))
    return Recall(length, overall, {depth: proportion(n, trials) for depth, n in hits.items()})


def build(
    tokenizer: Tokenizer, length: int, seed: int
) -> tuple[list[int], list[tuple[list[int], list[int]]]]:
    """The haystack, and each depth's question and answer. With any of them it fits in `length`."""
    rng, encode = random.Random(seed), tokenizer.encode
    needles, questions = [], []
    for owner in rng.sample(_OWNERS.split(), len(DEPTHS)):
        stated, number = f"The {owner}'s secret number is", f" {rng.randrange(10**6, 10**7)}"
        needles.append(encode(f" {stated}{number}."))
        asked = f"\n\nQuestion: What is the {owner}'s secret number?\nAnswer: {stated}"
        questions.append((encode(asked), encode(number)))
    haystack = tokenizer.with_start(encode("Remember the secret numbers in this text.\n\n"))
    least = len(haystack) + sum(map(len, needles)) + max(len(q) + len(a) for q, a in questions)
    if length < least:
        raise SettingsError(f"--needle {length} is too short: the needles take {least} tokens.")
    filler, placed = _filler(tokenizer, length - least, rng), 0
    for depth, needle in zip(DEPTHS, needles, strict=True):
        end = len(filler) * depth // 100
        haystack += [token for sentence in filler[placed:end] for token in sentence] + needle
        placed = end
    return haystack, questions


def _filler(tokenizer: Tokenizer, room: int, rng: random.Random) -> list[list[int]]:
    parts = [
        [tokenizer.encode(f" {words}") for words in choices.split(",")]
        for choices in (_WHO, _DID, _WHERE, _WHEN)
    ]
    stop, sentences = tokenizer.encode("."), list[list[int]]()
    while True:
        sentence = [token for choices in parts for token in rng.choice(choices)] + stop
        if (room := room - len(sentence)) < 0:
            return sentences
        sentences.append(sentence)
