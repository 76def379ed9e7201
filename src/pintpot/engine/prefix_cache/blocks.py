"""The two things that the cache holds: pages of keys and values, and recurrent snapshots."""

import enum
import hashlib
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

TOKEN_BYTES = 4
DIGEST_BYTES = 16


class SnapshotKind(enum.IntFlag):
    """Why a snapshot was taken."""

    TURN = 1  # at the end of a message, a prompt or an answer, or where two prompts part
    PERIODIC = 2  # one of the chain that bounds how much an edit recomputes
    SYSTEM = 4  # after the system block, which other conversations share


@dataclass(eq=False, slots=True, kw_only=True, repr=False)
class CacheBlock:
    device: int | None = None  # its page or slot in the back end
    data: Bytes | None = None  # its copy in RAM
    last_used: int = 0  # by the tree's clock
    alive: bool = True  # False once it has left the tree


@dataclass(eq=False, slots=True, repr=False)
class Node(CacheBlock):
    """One page of tokens. Only a leaf can be partly empty."""

    parent: "Node"  # the root's is itself
    start: int
    tokens: bytes
    digest: bytes  # of every token up to its last
    children: dict[bytes, "Node"] = field(default_factory=dict)
    snapshots: list["Snapshot"] = field(default_factory=list)  # those that end in it
    priority: float = 0.0  # the lowest is evicted first; it never falls, or exceeds its parent's
    lost_child: bool = False  # whether something that followed it was evicted

    @property
    def end(self) -> int:
        return self.start + len(self.tokens) // TOKEN_BYTES

    @property
    def order(self) -> tuple[float, int]:
        """Sorts a conversation's last page first, since each page needs all before it."""
        return self.priority, -self.start


@dataclass(eq=False, slots=True, repr=False)
class Snapshot(CacheBlock):
    """Recurrent state after `end` tokens."""

    node: Node
    end: int
    earliest: int  # the shortest prefix that it can be rewound to
    kind: SnapshotKind
    heat: float = 1.0  # how likely its conversation is to resume here; later snapshots decay it
    saves: tuple[int, int] = (-1, 0)  # memo: the tree's version, and the tokens only it saves

    @property
    def tokens(self) -> bytes:
        """The tokens of its page that it covers."""
        return self.node.tokens[: (self.end - self.node.start) * TOKEN_BYTES]


def prefix_digest(parent: bytes, tokens: bytes) -> bytes:
    """The digest of a prefix, from that of its whole pages and the tokens after them."""
    return hashlib.sha256(parent + tokens).digest()[:DIGEST_BYTES]


def common_tokens(a: bytes, b: bytes) -> int:
    length = min(len(a), len(b))
    differing = int.from_bytes(a[:length], "little") ^ int.from_bytes(b[:length], "little")
    same_bytes = ((differing & -differing).bit_length() - 1) // 8 if differing else length
    return same_bytes // TOKEN_BYTES
