"""Python's constants, in the form that a kernel may read."""

import triton.language as tl

from pintpot.backends.gpu.executor import tables
from pintpot.core import step

PAGE_TOKENS = tl.constexpr(step.PAGE_TOKENS)
SHORT_SPAN = tl.constexpr(step.SHORT_SPAN)
CHUNK = tl.constexpr(tables.CHUNK)
RECORD = tl.constexpr(tables.RECORD)
FIRST_ROW = tl.constexpr(tables.FIRST_ROW)
COUNT = tl.constexpr(tables.COUNT)
START = tl.constexpr(tables.START)
SLOT = tl.constexpr(tables.SLOT)
JOURNALLED = tl.constexpr(tables.JOURNALLED)
CURSOR = tl.constexpr(tables.CURSOR)
FIRST_CHUNK = tl.constexpr(tables.FIRST_CHUNK)
CELL = tl.constexpr(tables.CELL)
SNAPSHOT = tl.constexpr(tables.SNAPSHOT)
