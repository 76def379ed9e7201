import pytest

from pintpot.engine import Engine
from tests.support.driver import assert_no_leaks, capacity_for
from tests.support.hash_backend import HashBackend


@pytest.fixture
def make_engine():
    """Makes (engine, back end) pairs, and checks each for leaks when the test ends."""
    engines = []

    def make(ctx_size=1024, parallel=2, ubatch_size=32, snapshots=4, banned=(), **options):
        backend = HashBackend(capacity_for(ctx_size, parallel, ubatch_size, snapshots), **options)
        engines.append(Engine(backend, ctx_size, parallel, ubatch_size, banned))
        return engines[-1], backend

    yield make
    for engine in engines:
        engine.close()
        if not engine._jobs:
            assert_no_leaks(engine)
