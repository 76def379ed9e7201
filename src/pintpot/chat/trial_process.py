"""The program that `trials.py` runs. It imports nothing of pintpot's, so that it starts at once.

Each line in is `[task, text]`, and each line out `[text, error, CPU seconds]`, in JSON. A grammar
that takes too much time, memory or stack ends the process, which is the only way to stop it.
"""

import json
import signal
import sys
import threading
import time
from contextlib import suppress

MAX_ALTERNATIVES = 20_000  # at one point; by default llguidance gives up on a list of 2,000 words
_MEMORY_BYTES = 1 << 30


def _limit_memory() -> None:
    if sys.platform != "win32":
        import resource

        for kind, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, _MEMORY_BYTES)):
            with suppress(ValueError, OSError):  # it is lower already
                resource.setrlimit(kind, (most, most))


def _stack_bytes() -> int:
    """Half of what the threads have that will use the grammar."""
    usual = 2 << 20
    if sys.platform != "win32":
        import resource

        if (limit := resource.getrlimit(resource.RLIMIT_STACK)[0]) != resource.RLIM_INFINITY:
            usual = limit
    return usual >> 17 << 16  # in whole pages


def _end_after(cpu_seconds: float) -> None:
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)


def _serve(cpu_seconds: float) -> None:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

    tokenizer = LLTokenizer("byte")
    limits = LLParserLimits(max_items_in_row=MAX_ALTERNATIVES, verbose_errors=False)
    print(flush=True)  # ready
    for line in sys.stdin:
        task, text = json.loads(line)
        start, converted = time.process_time(), ""
        _end_after(cpu_seconds)
        try:
            if task == "convert":
                text = converted = grammar_from("grammar", text)
            matcher = LLMatcher(tokenizer, text, log_level=0, limits=limits)
            matcher.compute_bitmask()  # some faults show only now, as when nothing fits
            error = matcher.get_error()
        except ValueError as problem:
            error = str(problem)
        _end_after(0)
        reason = error.strip().partition("\n")[0][:200]
        print(json.dumps([converted, reason, time.process_time() - start]), flush=True)


if __name__ == "__main__":
    packages, seconds, stack_bytes = sys.argv[1:]
    sys.path.append(packages)  # where llguidance is
    _limit_memory()
    threading.stack_size(min(int(stack_bytes), _stack_bytes()))
    threading.Thread(target=_serve, args=[float(seconds)]).start()
