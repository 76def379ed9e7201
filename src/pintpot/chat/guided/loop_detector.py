"""Detects reasoning that is stuck in a loop, repeating itself."""

from collections import Counter, deque

PHRASE_TOKENS = 12
REPEATS = 4  # a model may well write a passage out again two or three times
WINDOW_TOKENS = 256
STALE_SHARE = 0.95


class LoopDetector:
    """Counts phrases rather than seeking a period, since a sampled loop varies its order."""

    def __init__(self) -> None:
        self._phrase: deque[int] = deque(maxlen=PHRASE_TOKENS)
        self._seen: Counter[int] = Counter()
        self._window: deque[bool] = deque([False] * WINDOW_TOKENS)
        self._stale = 0

    def looping(self, token: int) -> bool:
        """Takes the next token, and says whether nearly all the latest phrases are repeats."""
        self._phrase.append(token)
        phrase = hash(tuple(self._phrase))
        self._seen[phrase] += 1
        self._window.append(self._seen[phrase] > REPEATS)
        self._stale += self._window[-1] - self._window.popleft()
        return self._stale >= STALE_SHARE * WINDOW_TOKENS
