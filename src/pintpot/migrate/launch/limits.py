"""How much of a launch file is read. Real ones are a hundred times smaller."""

from pintpot.errors import SettingsError
from pintpot.options.config_file import TOO_DEEP
from pintpot.options.values import MAX_DEPTH

MAX_EXPANDED = 1024 * 1024  # characters that variables, macros and YAML aliases give in all
MAX_WORDS = 1000  # in one command
MAX_COMMANDS = 256


class LimitError(SettingsError):
    """The file is understood, and is more than pintpot reads."""


class ExpansionLimit:
    """Counts all that one file expands to, because ten lines can double a value ten times."""

    _characters = 0

    def add(self, characters: int) -> None:
        self._characters += characters
        if self._characters > MAX_EXPANDED:
            problem = f"Its variables or aliases expand to more than {MAX_EXPANDED:,} characters"
            raise LimitError(f"{problem}, which is the limit.")


def check_nesting(depth: int) -> None:
    """Of YAML, of ${...}, of macros, and of commands inside commands."""
    if depth > MAX_DEPTH:
        raise LimitError(TOO_DEEP)
