"""What this machine has, and how much of it a model should take.

Names load when first used, because `pintpot --help` reads the flags in `plan.launch`.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pintpot.options.validation import validate
    from pintpot.plan.hardware.host import Hardware, probe
    from pintpot.plan.planner import make_plan
    from pintpot.plan.result import Plan
    from pintpot.plan.sources import plan_for

__all__ = ["Hardware", "Plan", "make_plan", "plan_for", "probe", "validate"]

_HOMES = {
    "Hardware": "hardware",
    "Plan": "result",
    "make_plan": "planner",
    "plan_for": "sources",
    "probe": "hardware",
    "validate": "validation",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
