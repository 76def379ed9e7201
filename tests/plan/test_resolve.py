"""A plan leaves nothing to choose, and carries each option to the component that needs it."""

from dataclasses import fields, is_dataclass

import pytest

from pintpot.core import config
from pintpot.options import Options
from pintpot.plan.planner import plan_for

MIB = 2**20


def values_in(part):
    for field in fields(part):
        value = getattr(part, field.name)
        yield from values_in(value) if is_dataclass(value) else [(field.name, value)]


@pytest.mark.parametrize("vram", [0, 24 << 30])
def test_no_value_is_left_open(standin, vram):
    plan = plan_for(Options.of(str(standin()), vram=(vram,), ram=32 << 30))
    parts = [x for x in vars(plan).values() if type(x).__module__ == config.__name__]
    assert len(parts) == len(fields(plan)) - len(("model", "alias", "fit", "flags"))
    assert [name for part in parts for name, x in values_in(part) if x in (None, "auto")] == [
        "kind",  # of speculation, where auto is a policy of the engine's
        "reasoning_format",  # and here llama-server's name for one format
    ]


def test_options_reach_their_components(standin, tmp_path):
    given = {
        "ctx_size": 512, "parallel": 2, "ubatch_size": 64, "cache_ram": 3, "max_queue": 5,
        "context_shift": True, "keep": 7, "spec_type": "ngram", "spec_draft_n_max": 4,
        "spec_draft_n_min": 2, "slot_save_path": tmp_path, "cache_disk": 9, "reasoning": "off",
        "reasoning_budget": 11, "chat_template_kwargs": {"a": 1, "enable_thinking": True},
        "allowed_media_domains": ["example.com"], "image_max_tokens": 99, "mlock": True,
    }  # fmt: skip
    plan = plan_for(Options.of(str(standin()), device="cpu", threads=1, ram=8 << 30, **given))
    assert plan.engine == config.EngineConfig(
        *(512, 2, 64),
        max_queue=5,
        context_shift=True,
        keep=7,
        cache_ram_bytes=3 * MIB,
        speculation=config.SpeculationConfig("ngram", 2, 4),
    )
    assert (plan.disk_cache.folder, plan.disk_cache.limit_bytes) == (str(tmp_path), 9 * MIB)
    assert plan.chat == config.ChatConfig("", {"a": 1, "enable_thinking": False}, 11, "auto")
    assert plan.media == config.MediaConfig("", ("example.com",), False)
    assert (plan.vision.max_tokens, plan.weights.mlock, plan.backend.threads) == (99, True, 1)
