"""A schema's limits on a string, for formats that do not write it as JSON."""

from pintpot.chat.grammar.rules import regex_terminal
from pintpot.chat.schemas import Schema

STRING_KEYWORDS = frozenset(["pattern", "format", "minLength", "maxLength", "not", "if"])

_MAX_COUNTED = 4096  # while characters are counted, no token can reuse the last one's mask
_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_CLOCK = r"([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HOST = r"[A-Za-z0-9]+([.-][A-Za-z0-9]+)*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "hostname": _HOST,
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_HOST}",
}


def string_limits(schema: Schema) -> dict[tuple[str, ...], str]:
    """Terminals that the whole string must match, by the keywords that ask for them."""
    limits: dict[tuple[str, ...], str] = {}
    if isinstance(pattern := schema.get("pattern"), str):
        limits["pattern",] = regex_terminal(_whole_match(pattern))
    if shape := _FORMATS.get(str(schema.get("format"))):
        limits["format",] = f"/{shape}/"
    lengths = {
        key: n
        for key in ("minLength", "maxLength")
        if type(n := schema.get(key)) is int and 0 <= n <= _MAX_COUNTED
    }
    if lengths:
        least, most = lengths.get("minLength", 0), lengths.get("maxLength", "")
        limits[*lengths] = f"/(?s:.{{{least},{most}}})/"
    return limits


def _whole_match(pattern: str) -> str:
    """A schema's pattern matches anywhere unless it is anchored; a terminal matches the whole."""
    anchored_end = pattern.endswith("$") and not pattern.endswith(r"\$")
    core = pattern.removeprefix("^")[: -1 if anchored_end else None]
    core = core.replace("$|^", "|")
    return (
        f"{'' if pattern.startswith('^') else '(?s:.*)'}({core}){'' if anchored_end else '(?s:.*)'}"
    )
