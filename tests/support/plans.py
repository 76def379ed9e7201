"""A plan for a test's own back end."""

from pintpot.core.placement import Usage
from pintpot.options import Options
from pintpot.plan.hardware.machine import Machine
from pintpot.plan.inventory import Inventory, ModelPart
from pintpot.plan.resolve import Plan, resolve
from pintpot.plan.search.costs import ModelProfile
from pintpot.plan.solve import find_fit


def bare_plan(options: Options, context_length: int) -> Plan:
    """For a model on the CPU with no weights and no recurrent state."""
    inventory = Inventory(context_length, ModelPart(), [ModelPart()], ModelPart())
    profile = ModelProfile(inventory, lambda capacity, placement: (Usage(),))
    return resolve(
        options, find_fit(options, profile, Machine(cores=2, ram=2**40), bandwidth=10e9), {}
    )
