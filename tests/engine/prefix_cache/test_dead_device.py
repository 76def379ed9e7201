"""A GPU that fails stops the engine, and costs the disk nothing."""

import pytest

from pintpot.errors import DeviceError, UnavailableError
from tests.support.driver import Run, alone, greedy

PROMPT = [i % 47 for i in range(2500)]
SIZES = {"ctx_size": 4096, "ubatch_size": 512, "disk": 9999}
CALLS = ["import_page", "import_slot", "step", "copy_slot"]


@pytest.mark.parametrize("first", CALLS)
def test_the_saved_cache_is_neither_lost_nor_added_to(make_engine, tmp_path, monkeypatch, first):
    def saved():
        return {path: path.read_bytes() for path in tmp_path.glob("*/*") if path.name != "lock"}

    def die(*args):
        for name in (*CALLS, "export_page", "export_slot"):
            monkeypatch.setattr(backend, name, die)
        raise DeviceError("an illegal address")

    engine, _ = make_engine(**SIZES)
    expected = alone(engine, greedy(PROMPT)).ids
    engine.close()
    before = saved()

    engine, backend = make_engine(**SIZES)
    monkeypatch.setattr(backend, first, die)
    assert (
        "The GPU failed: an illegal address"
        in alone(engine, greedy([*PROMPT, *PROMPT[:1400]])).finish.error
    )
    assert engine.wait_for_fault()
    with pytest.raises(UnavailableError, match="an illegal address"):
        Run(greedy([3])).start(engine)
    assert saved() == before

    run = alone(make_engine(**SIZES)[0], greedy(PROMPT))
    assert (run.ids, run.finish.cached_tokens) == (expected, len(PROMPT) - 1)
