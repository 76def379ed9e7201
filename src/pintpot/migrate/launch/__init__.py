"""Launch files: the commands that one holds, and the text of one. Nothing here runs anything."""

from pintpot.migrate.launch.documents import settings_file
from pintpot.migrate.launch.files import compose_file, shell_command, systemd_unit
from pintpot.migrate.launch.finding import find_launches
from pintpot.migrate.launch.limits import MAX_BYTES
from pintpot.migrate.launch.records import UNSET, Launch, unset_note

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
