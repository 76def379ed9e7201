"""Launch files: the commands that one holds, and the text of one. Nothing here runs anything."""

from pintpot.plan.launch.documents import settings_file
from pintpot.plan.launch.files import compose_file, shell_command, systemd_unit
from pintpot.plan.launch.finding import find_launches
from pintpot.plan.launch.limits import MAX_BYTES
from pintpot.plan.launch.records import UNSET, Launch, unset_note

__all__ = [
    "MAX_BYTES",
    "UNSET",
    "Launch",
    "compose_file",
    "find_launches",
    "settings_file",
    "shell_command",
    "systemd_unit",
    "unset_note",
]
