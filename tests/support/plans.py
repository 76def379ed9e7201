"""A plan for a test's own back end."""

from pintpot.placement import Usage
from pintpot.plan import Plan, make_plan
from pintpot.plan.costs import Subject
from pintpot.plan.inventory import Inventory, Part
from pintpot.plan.machine import Machine
from pintpot.settings import Settings


def bare_plan(settings: Settings, context_length: int) -> Plan:
    """For a model on the CPU with no weights and no recurrent state."""
    inventory = Inventory(context_length, Part(), [Part()], Part())
    subject = Subject(inventory, lambda capacity, placement: (Usage(),))
    return make_plan(settings, subject, Machine(cores=2, ram=2**40), bandwidth=10e9)
