"""A model's life inside a command: loaded with notices, and stopped without a long wait."""

import argparse
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from pintpot.cli.flags import sampling_from
from pintpot.cli.streams import notice
from pintpot.options import Options
from pintpot.runtime import Runtime, start

_CLOSE_SECONDS = 1.0


@contextmanager
def running(options: Options, args: argparse.Namespace, interrupted: int) -> Iterator[Runtime]:
    """`interrupted` is the exit status if the command ends in the middle of a long step."""
    runtime = start(options, sampling_from(args))
    try:
        for warning in runtime.plan.warnings:
            notice(f"pintpot: warning: {warning}")
        yield runtime
    finally:
        closer = threading.Thread(target=runtime.close, daemon=True)
        closer.start()
        closer.join(_CLOSE_SECONDS)
        if closer.is_alive() and sys.exc_info()[0] is KeyboardInterrupt:
            os._exit(interrupted)  # a step cannot be cut short, and can take a minute
        closer.join()
