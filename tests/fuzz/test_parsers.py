import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fuzz.targets import TARGETS

every_target = pytest.mark.parametrize("name", TARGETS)
FOUND = Path(__file__).with_name("found")
"""Inputs that once failed, each named for its target and its fault."""


def mutated(seed, rng):
    data = bytearray(seed)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, source = (rng.randrange(len(data) + 1) for _ in range(2))
        patch = rng.choice([rng.randbytes(1), b"\xff" * 4, b"9", data[source : source + 12], b""])
        data[at : at + rng.choice([len(patch), len(patch), 0, 3])] = patch
    return bytes(data)


@every_target
def test_a_short_seeded_run(name, tmp_path):
    target, rng = TARGETS[name], random.Random(0)
    seeds = list(target.seeds(tmp_path))
    assert target.check(seeds[0], tmp_path)
    for path in FOUND.glob(f"{name}-*"):
        target.check(path.read_bytes(), tmp_path)
    accepted = [target.check(mutated(rng.choice(seeds), rng), tmp_path) for _ in range(200)]
    assert any(accepted)


@pytest.mark.full
@every_target
def test_ten_minutes_guided_by_coverage(name, tmp_path):
    pytest.importorskip("atheris")
    command = [sys.executable, "-m", "tests.fuzz.guided", name, tmp_path, "-max_total_time=600"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-4000:]
    edges = re.findall(r"cov: (\d+)", done.stderr)
    assert edges and int(edges[-1]) > int(edges[0]), "nothing guided the fuzzer"
