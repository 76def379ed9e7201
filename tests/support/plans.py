"""A plan for a test's own back end."""

from pintpot.core.placement import Usage
from pintpot.plan import Plan, make_plan
from pintpot.plan.hardware.machine import Machine
from pintpot.plan.inventory import Inventory, ModelPart
from pintpot.plan.search.costs import ModelProfile
from pintpot.settings import Settings


def bare_plan(settings: Settings, context_length: int) -> Plan:
    """For a model on the CPU with no weights and no recurrent state."""
    inventory = Inventory(context_length, ModelPart(), [ModelPart()], ModelPart())
    subject = ModelProfile(inventory, lambda capacity, placement: (Usage(),))
    return make_plan(settings, subject, Machine(cores=2, ram=2**40), bandwidth=10e9)
