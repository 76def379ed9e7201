import json
import random

import pytest

from pintpot.cli import main

WORDS = "the quick brown fox and a slow grey heron met by the old mill at dusk".split()  # noqa: SIM905


@pytest.fixture(scope="session")
def prose():
    chance = random.Random(0)
    return lambda words: " ".join(chance.choices(WORDS, k=words))


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    chance, path = random.Random(1), tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text("".join(" ".join(chance.choices(WORDS, k=9)) + ".\n" for _ in range(20)))
    return path


@pytest.fixture
def run_eval(capsys, monkeypatch, tmp_path):
    """`run_eval(*words)`: the status, and what `pintpot eval` printed and said."""
    monkeypatch.setenv("PINTPOT_CACHE", str(tmp_path / "cache"))

    def run(*words):
        try:
            status = main(["eval", "--device", "cpu", "-t", "1", *map(str, words)])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def results(run_eval):
    def run(*words):
        status, out, err = run_eval(*words, "--json")
        assert status == 0, err
        return json.loads(out)["results"]

    return run
