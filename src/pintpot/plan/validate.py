"""The checks on settings that need no model, so they can run before a download."""

from collections.abc import Sequence

from pintpot.errors import SettingsError
from pintpot.settings import Settings
from pintpot.step import KV_CODECS

DEVICES = ("auto", "cpu", "reference")


def validate(settings: Settings) -> None:
    """Raises SettingsError, naming the flag."""
    _one_of("--device", settings.device, DEVICES)
    _one_of("--cache-type-k (-ctk)", settings.cache_type_k, KV_CODECS)
    _one_of("--cache-type-v (-ctv)", settings.cache_type_v, KV_CODECS)
    _between("--ctx-size (-c)", settings.ctx_size, 2, 2**24)
    _between("--threads (-t)", settings.threads, 1, 1024)
    _between("--parallel (-np)", settings.parallel, 1, 256)
    _between("--ubatch-size (-ub)", settings.ubatch_size, 1, 65536)
    _between("--cache-ram", settings.cache_ram, 0, 2**24)


def _one_of(flag: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise SettingsError(f"{flag} must be one of {', '.join(choices)}, not {value!r}.")


def _between(flag: str, value: int | None, least: int, most: int) -> None:
    if not isinstance(value, int | None):
        raise SettingsError(f"{flag} must be a whole number, not {value!r}.")
    if value is not None and not least <= value <= most:
        raise SettingsError(f"{flag} must be between {least} and {most}, not {value}.")
