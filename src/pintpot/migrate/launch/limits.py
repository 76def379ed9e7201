"""How much of a launch file is read. Real ones are a hundred times smaller."""

from pintpot.errors import SettingsError

MAX_BYTES = 256 * 1024
MAX_NESTING = 16  # of YAML, of ${...}, and of commands inside commands
MAX_EXPANDED = 1024 * 1024  # characters that variables, macros and YAML aliases give in all
MAX_WORDS = 1000  # in one command
MAX_COMMANDS = 256


class LimitError(SettingsError):
    """The file is understood, and is more than pintpot reads."""


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise LimitError(f"It nests more than {MAX_NESTING} deep, which is the limit.")


def check_expanded(characters: int) -> None:
    if characters > MAX_EXPANDED:
        raise LimitError(
            f"Its variables or aliases expand to more than {MAX_EXPANDED:,} characters, which is "
            "the limit."
        )
