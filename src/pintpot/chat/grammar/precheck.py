"""Tries each grammar in a process of its own, before this one compiles it.

llguidance's compiler cannot be interrupted. A short grammar can keep it busy for hours, or overflow
its stack, and no count of the grammar's parts tells which will.
"""

import hashlib
import threading
import time
from collections import OrderedDict
from contextlib import closing
from pathlib import Path

from pintpot.chat.child import Child, Limits

MAX_GRAMMAR_CHARACTERS = 1 << 18
# Of CPU time.
TRIAL_SECONDS = 2.0
REQUEST_SECONDS = 6.0

# The stack limits nesting. A written grammar gets less, since it can nest repetitions by the
# thousand, which compiles in time and then takes seconds for a token. A schema's patterns cannot.
_STACK_BYTES, _WRITTEN_STACK_BYTES = 4 << 20, 1 << 20
_KEPT = 1 << 14
_LIGHT_SECONDS = 0.1  # a process that has worked harder may hold much memory, and is not kept
_NO_PROCESS = "no process could be started to try it in"
_TOO_LONG = f"it has over {MAX_GRAMMAR_CHARACTERS:,} characters"
_TOO_HARD = f"it nests too deeply, or takes over {TRIAL_SECONDS:g} seconds or 1 GiB to compile"


class TooHardError(Exception):
    """No more can be tried for this grammar."""


class _Process(Child):
    def __init__(self, stack_bytes: int) -> None:
        limits = Limits(TRIAL_SECONDS, stack_bytes=stack_bytes)
        try:
            super().__init__(
                Path(__file__).with_name("precheck_process.py"), ["llguidance"], limits
            )
        except OSError:
            raise TooHardError(_NO_PROCESS) from None

    def attempt(self, task: str, text: str) -> tuple[str, str, float]:
        """The converted grammar, the error, and the CPU seconds."""
        try:
            answer = self.ask(task, text.encode(errors="replace").decode())
        except OSError:
            raise TooHardError(_NO_PROCESS) from None
        converted, error, seconds = answer or ("", _TOO_HARD, TRIAL_SECONDS)
        return converted, error, seconds


class Verdicts:
    """The latest trials' errors, since agents send the same tools each turn. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._errors: OrderedDict[bytes, str] = OrderedDict()
        self._spare: _Process | None = None

    def swap_spare(self, process: _Process | None) -> _Process | None:
        """One idle process is kept, since starting it takes far longer than most trials."""
        with self._lock:
            spare, self._spare = self._spare, process
        return spare

    def get(self, key: bytes) -> str | None:
        with self._lock:
            if key in self._errors:
                self._errors.move_to_end(key)
            return self._errors.get(key)

    def put(self, key: bytes, error: str) -> None:
        with self._lock:
            self._errors[key] = error
            if len(self._errors) > _KEPT:
                self._errors.popitem(last=False)


class Trials:
    """Those of one grammar and its parts, on one thread. The process starts when first needed."""

    def __init__(self, verdicts: Verdicts) -> None:
        self._verdicts = verdicts
        self._process: _Process | None = None
        self._tried_seconds = 0.0
        self._deadline = time.thread_time() + REQUEST_SECONDS

    def check_time(self) -> None:
        if time.thread_time() + self._tried_seconds > self._deadline:
            raise TooHardError(f"it takes over {REQUEST_SECONDS:g} seconds to prepare")

    def compiles(self, part: str) -> bool:
        self.check_time()
        return not self.error(part)

    def error(self, lark: str) -> str:
        """Empty if it is safe to compile."""
        if len(lark) > MAX_GRAMMAR_CHARACTERS:
            return _TOO_LONG
        key = hashlib.sha256(lark.encode(errors="replace")).digest()
        if (error := self._verdicts.get(key)) is None:
            process = self._process or self._verdicts.swap_spare(None)
            self._process = process if process and process.alive else _Process(_STACK_BYTES)
            _, error, seconds = self._process.attempt("compile", lark)
            self._tried_seconds += seconds
            self._verdicts.put(key, error)
        return error

    def close(self) -> None:
        process, self._process = self._process, None
        if process and self._tried_seconds < _LIGHT_SECONDS:
            process = self._verdicts.swap_spare(process)
        if process:
            process.close()


def convert(written: str) -> str:
    """GBNF or Lark, in a form that is safe to compile."""
    if len(written) > MAX_GRAMMAR_CHARACTERS:
        raise TooHardError(_TOO_LONG)
    with closing(_Process(_WRITTEN_STACK_BYTES)) as process:
        grammar, error, _ = process.attempt("convert", written)
    if error:
        raise TooHardError(error)
    return grammar
