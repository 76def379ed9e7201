"""Plans that lend the KV cache's unfilled pages to the expert cache."""

import pytest

from pintpot.backends.gpu import CUDA
from pintpot.backends.gpu.executor.stage_plan import plan_stages
from pintpot.backends.gpu.moe_offload.buffers import PLACE_BYTES
from pintpot.loader import load_model, open_headers


@pytest.fixture(scope="module")
def small(plan, full):
    return plan(full, [8], gpu=("RTX 3060",), spec_type="none")


def test_lending_speeds_up_a_short_context_and_leaves_a_full_one_as_it_was(small):
    without = small.predictor.predict(small.layout._replace(lends_pages=False))
    assert small.ctx_size == 262_144 and small.placement.shares[0].lends_pages
    assert small.speed.decode_empty > 1.1 * without.decode_empty
    assert small.speed.decode_full == pytest.approx(without.decode_full, rel=0.005)
    assert "240 GB/s" in small.speed.basis  # the 3060 of 12 GB has 360


def test_the_plan_says_what_share_of_the_experts_the_back_end_has_room_for(small, full):
    model = load_model(open_headers(full))
    (stage,) = plan_stages(model, small.layout.capacity, small.placement, CUDA)
    pools = stage.layout.offload.pools
    experts = 256 * small.layout.cpu_moe
    own = sum((pool.places < stage.usage().expert_cache / PLACE_BYTES).sum() for pool in pools)
    shares = own / experts, sum(pool.size for pool in pools) / experts
    (why,) = (reason.why for reason in small.reasons if reason.setting == "expert cache")
    assert why.endswith(
        "{:.0%} of them; with the KV cache's unfilled pages, up to {:.0%}".format(*shares)
    )


@pytest.mark.parametrize(
    ("vram", "flags", "lends"),
    [(8, {"expert_cache": 100}, True), (8, {"expert_cache": 0}, False), (24, {}, False)],
)
def test_pages_are_lent_wherever_an_expert_cache_is_wanted(plan, full, vram, flags, lends):
    made = plan(full, [vram], spec_type="none", **flags)
    assert made.placement.shares[0].lends_pages == lends
