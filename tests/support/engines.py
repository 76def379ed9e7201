"""Fixtures that make engines, for the tests of the engine and of the runtime."""

from contextlib import ExitStack

import pytest

from pintpot.core.config import EngineConfig, SpeculationConfig
from pintpot.engine import Engine
from pintpot.engine.prefix_cache.folder import folder_name, open_folder
from pintpot.options import Options
from pintpot.runtime import load_backend
from tests.support.driver import assert_no_leaks, capacity_for
from tests.support.hash_backend import HashBackend


@pytest.fixture
def make_engine(tmp_path):
    """Makes (engine, back end) pairs, and checks each for leaks when the test ends.

    `ram` and `disk` are in pages, and a snapshot is as large as 64. Engines with a disk share
    `tmp_path`. They keep time by their back end's clock.
    """
    engines = []

    def make(
        ctx_size=1024,
        parallel=2,
        ubatch_size=32,
        snapshots=4,
        banned=(),
        *,
        ram=0,
        disk=0,
        owner="model",
        keep=None,
        max_queue=64,
        speculation=None,
        kind=HashBackend,
        **options,
    ):
        backend = kind(capacity_for(ctx_size, parallel, ubatch_size, snapshots), **options)
        folder = (
            open_folder(tmp_path / folder_name(owner), disk * backend.page_bytes) if disk else None
        )
        config = EngineConfig(
            *(ctx_size, parallel, ubatch_size),
            max_queue=max_queue,
            context_shift=keep is not None,
            keep=keep or 0,
            cache_ram_bytes=ram * backend.page_bytes,
            speculation=speculation or SpeculationConfig(),
        )
        engine = Engine(backend, config, banned, cache_folder=folder, clock=lambda: backend.seconds)
        engines.append(engine)
        return engine, backend

    yield make
    for engine in engines:
        engine.close()
        if not (engine.fault or "").startswith("The GPU failed"):  # that leaves all as it was
            assert not engine._core.jobs
            assert_no_leaks(engine)


@pytest.fixture
def real_engine(standin):
    """Makes engines as the runtime does, from a stand-in's size or a path, and options."""
    with ExitStack() as undo:

        def make(model, **chosen):
            path = standin(model, "q8_0") if isinstance(model, str) else model
            given = Options.of(str(path), **{"device": "cpu", "threads": 1, **chosen})
            loaded = load_backend(given)
            undo.callback(loaded.backend.close)
            engine = loaded.start_engine()
            undo.callback(assert_no_leaks, engine)
            undo.callback(engine.close)
            return engine

        yield make
