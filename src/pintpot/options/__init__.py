"""What a user can ask for, and how flags, variables and files are read.

`declared.py` has the options for a model. `command_flags.py` adds those that commands read.
"""

from pintpot.options.declared import Options

__all__ = ["Options"]
