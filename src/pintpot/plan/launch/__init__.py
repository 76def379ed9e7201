"""Launch files: the command that one holds, and the text of one. Nothing here runs anything."""

from pintpot.plan.launch.documents import settings_file
from pintpot.plan.launch.limits import MAX_BYTES

__all__ = ["MAX_BYTES", "settings_file"]
