"""What this machine has, and how much of it a model should take."""

from pintpot.plan.hardware import Hardware, probe
from pintpot.plan.planner import Plan, make_plan
from pintpot.plan.validate import validate

__all__ = ["Hardware", "Plan", "make_plan", "probe", "validate"]
