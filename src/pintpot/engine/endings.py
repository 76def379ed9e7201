"""The logits that followed the last few prompts, kept for models with recurrent state.

With them a repeated prompt reads nothing, even from a snapshot that cannot be rewound.
"""

import hashlib

from pintpot.engine.pool import Ids
from pintpot.engine.sampling import Logits

KEPT = 16  # a megabyte each


class Endings:
    def __init__(self) -> None:
        self._logits: dict[bytes, Logits] = {}  # oldest first

    def get(self, prompt: Ids) -> Logits | None:
        """The caller must not change them."""
        return self._logits.get(_key(prompt))

    def put(self, prompt: Ids, logits: Logits) -> None:
        """Keeps `logits` itself."""
        key = _key(prompt)
        self._logits.pop(key, None)
        self._logits[key] = logits
        if len(self._logits) > KEPT:
            del self._logits[next(iter(self._logits))]


def _key(prompt: Ids) -> bytes:
    return hashlib.sha256(prompt.data).digest()
