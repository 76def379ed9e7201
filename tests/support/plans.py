"""A plan for a test's own back end."""

from pintpot.plan import Plan, make_plan
from pintpot.settings import Settings
from pintpot.step import Footprint


def bare_plan(settings: Settings, context_length: int) -> Plan:
    """For a model on the CPU with no weights and no recurrent state."""
    return make_plan(settings, context_length, 0, lambda capacity, threads: Footprint(1, 0, 0))
