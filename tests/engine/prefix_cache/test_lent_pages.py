"""With a back end that lends its free pages, other conversations make way for the running one."""

from pintpot.core.step import PAGE_TOKENS
from tests.support.driver import alone, greedy, reused

EARLIER, LATER = [1] * (8 * PAGE_TOKENS), [2] * 4


def after_both(make_engine, tokens, **options):
    engine, _ = make_engine(recurrent=False, **options)
    alone(engine, greedy(EARLIER, 1))
    alone(engine, greedy(LATER, tokens))
    return engine, len(engine._tiers.ram.pages)


def test_each_token_moves_one_idle_page_to_ram_from_where_it_is_reused(make_engine):
    _, sooner = after_both(make_engine, 5, ram=100, lends_pages=True)
    engine, later = after_both(make_engine, 8, ram=100, lends_pages=True)
    assert later == sooner + 3
    assert reused(engine, [*EARLIER, 3]) == len(EARLIER)


def test_pages_stay_on_a_device_that_has_no_other_use_for_them(make_engine):
    assert after_both(make_engine, 20, ram=100)[1] == 0


def test_no_prompt_is_lost_to_a_ram_tier_that_is_too_small(make_engine):
    engine, in_ram = after_both(make_engine, 20, ram=3, lends_pages=True)
    assert 0 < in_ram <= 3
    assert reused(engine, [*EARLIER, 3]) == len(EARLIER)


def test_a_ram_tier_that_is_large_and_full_gives_up_its_oldest_pages(make_engine):
    engine, _ = make_engine(recurrent=False, ram=16, lends_pages=True)
    prompts = [[token] * len(EARLIER) for token in range(4)]
    for prompt in prompts:
        alone(engine, greedy(prompt, 20))
    assert len(engine._tiers.device.pages) == 9  # the last conversation's
    assert reused(engine, [*prompts[2], 9]) == len(EARLIER)
