import io
import json
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from pintpot.cli import main
from tests.cli.conftest import parse

__all__ = ["parse"]


@pytest.fixture(scope="session")
def cli():
    """`cli(*words, stdin=b"")`: a command's status and output. Hypothesis cannot share capsys."""

    def run(*words, stdin=b""):
        streams = {"stdin": io.TextIOWrapper(io.BytesIO(stdin))}
        streams |= {"stdout": io.StringIO(), "stderr": io.StringIO()}
        with mock.patch.multiple(sys, **streams), mock.patch.dict("os.environ"):
            status = main([*map(str, words)])
        out, err = (streams[name].getvalue() for name in ("stdout", "stderr"))
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture(scope="session")
def imported(cli):
    """`imported(text, *flags)`: the JSON of `pintpot import`, with the text piped in."""

    def run(text, *flags):
        data = text if isinstance(text, bytes) else text.encode()
        result = cli("import", "--json", *flags, stdin=data)
        assert result.status == 0, result.err
        return json.loads(result.out)

    return run
