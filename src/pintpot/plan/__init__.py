"""From options, a model's header and a machine to a resolved plan.

`planner.py` is the way in. `solve.py` finds the best `Fit`, and `resolve.py` makes that a `Plan`.
"""
