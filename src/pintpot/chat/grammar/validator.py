"""Validates each grammar by compiling it in a subprocess, before this process compiles it.

llguidance's compiler cannot be interrupted. A short grammar can keep it busy for hours, or overflow
its stack, and no count of the grammar's parts tells which will.
"""

import hashlib
import threading
import time
from contextlib import closing
from pathlib import Path

from pintpot.chat.subprocess_worker import Limits, SubprocessWorker
from pintpot.chat.surrogates import encodable
from pintpot.core.lru_cache import ENTRY_BYTES, LruCache

MAX_GRAMMAR_CHARACTERS = 1 << 18
COMPILE_SECONDS = 2.0  # of CPU time, for each grammar or part
REQUEST_SECONDS = 6.0  # and for all of a request's

# The stack limits nesting. A user's grammar gets less, since it can nest repetitions by the
# thousand, which compiles in time and then takes seconds for a token. A schema's patterns cannot.
_STACK_BYTES, _USER_STACK_BYTES = 4 << 20, 1 << 20
_SCRIPT = Path(__file__).with_name("validator_process.py")
_CACHED_RESULTS = 1 << 14
_LIGHT_SECONDS = 0.1  # a process that has worked harder may hold much memory, and is not kept
_NO_PROCESS = "no process could be started to try it in"
_TOO_LONG = f"it has over {MAX_GRAMMAR_CHARACTERS:,} characters"
_TOO_COMPLEX = f"it nests too deeply, or takes over {COMPILE_SECONDS:g} seconds or 1 GiB to compile"


class GrammarError(Exception):
    """A grammar is invalid, or cannot be compiled within the limits."""


class _Process(SubprocessWorker):
    def __init__(self, stack_bytes: int) -> None:
        try:
            super().__init__(
                _SCRIPT, ["llguidance"], Limits(COMPILE_SECONDS, stack_bytes=stack_bytes)
            )
        except OSError:
            raise GrammarError(_NO_PROCESS) from None

    def run(self, task: str, text: str) -> tuple[str, str, float]:
        """The converted grammar, the error, and the CPU seconds."""
        try:
            result = self.call(task, encodable(text))
        except OSError:
            raise GrammarError(_NO_PROCESS) from None
        converted, error, seconds = result or ("", _TOO_COMPLEX, COMPILE_SECONDS)
        return converted, error, seconds


class ValidationCache:
    """What validators share: recent results, since agents resend their tools. Thread-safe."""

    def __init__(self) -> None:
        self.errors: LruCache[bytes, str] = LruCache(_CACHED_RESULTS * ENTRY_BYTES)
        self._lock = threading.Lock()
        self._spare: _Process | None = None

    def swap_spare(self, process: _Process | None) -> _Process | None:
        """One idle process is kept, since starting it takes far longer than most checks."""
        with self._lock:
            spare, self._spare = self._spare, process
        return spare


class GrammarValidator:
    """Validates one grammar and its parts, on one thread. The process starts when first needed."""

    def __init__(self, cache: ValidationCache) -> None:
        self._cache = cache
        self._process: _Process | None = None
        self._spent_seconds = 0.0
        self._deadline = time.thread_time() + REQUEST_SECONDS

    def check_time(self) -> None:
        if time.thread_time() + self._spent_seconds > self._deadline:
            raise GrammarError(f"it takes over {REQUEST_SECONDS:g} seconds to prepare")

    def compiles(self, part: str) -> bool:
        self.check_time()
        return not self.error(part)

    def error(self, lark: str) -> str:
        """The compiler's error, or an empty string if the grammar is safe to compile."""
        if len(lark) > MAX_GRAMMAR_CHARACTERS:
            return _TOO_LONG
        key = hashlib.sha256(lark.encode(errors="replace")).digest()
        if (error := self._cache.errors.get(key)) is None:
            process = self._process or self._cache.swap_spare(None)
            self._process = process if process and process.alive else _Process(_STACK_BYTES)
            _, error, seconds = self._process.run("compile", lark)
            self._spent_seconds += seconds
            self._cache.errors.put(key, error)
        return error

    def close(self) -> None:
        process, self._process = self._process, None
        if process and self._spent_seconds < _LIGHT_SECONDS:
            process = self._cache.swap_spare(process)
        if process:
            process.close()


def convert(source: str) -> str:
    """A user's GBNF or Lark, validated and converted to what llguidance compiles."""
    if len(source) > MAX_GRAMMAR_CHARACTERS:
        raise GrammarError(_TOO_LONG)
    with closing(_Process(_USER_STACK_BYTES)) as process:
        grammar, error, _ = process.run("convert", source)
    if error:
        raise GrammarError(error)
    return grammar
