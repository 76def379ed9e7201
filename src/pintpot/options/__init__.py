"""What a user can ask for, and how flags, variables and files are read.

`declared.py` has the options for a model. `flags.py` adds the flags that only a command reads.
"""

from pintpot.options.declared import Options

__all__ = ["Options"]
