import io
import os
import shlex
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from pintpot.cli import main
from tests.support.stores import store_variables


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


@pytest.fixture
def root(hub, tmp_path, monkeypatch):
    """The folder of all the stores of models, which are empty."""
    for name, value in store_variables(tmp_path).items():
        monkeypatch.setenv(name, value)
    for name in ("PINTPOT_URL", "PINTPOT_API_KEY", "LLAMA_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


@pytest.fixture
def cli(root, capsys, monkeypatch):
    """`cli(*words, typed=None)`: with `typed`, it runs as on a terminal."""

    def run(*words, typed=None):
        capsys.readouterr()
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdin", io.StringIO(typed or ""))
            for stream in (sys.stdin, sys.stderr):
                patch.setattr(stream, "isatty", lambda: typed is not None)
            status = main(list(map(str, words)))
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run
