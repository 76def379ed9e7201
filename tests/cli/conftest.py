import os
import shlex
from types import SimpleNamespace
from unittest import mock

import pytest

from pintpot.cli import main


@pytest.fixture
def parse(capsys):
    """`parse(line, **environ)`: what a command would be run with, and what was said first."""

    def run(line, command="serve", **environ):
        with (
            mock.patch.dict(os.environ, environ, clear=True),
            mock.patch(f"pintpot.cli.{command}.run", return_value=0) as started,
        ):
            try:
                status = main([command, *(shlex.split(line) if isinstance(line, str) else line)])
            except SystemExit as stop:
                status = stop.code
            after = dict(os.environ)
        options, args = started.call_args.args if started.called else (None, None)
        said = capsys.readouterr().err
        values = options and SimpleNamespace(**options.values())
        return SimpleNamespace(
            status=status, options=options, values=values, args=args, said=said, env=after
        )

    return run
