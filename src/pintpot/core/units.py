"""Sizes of memory and lengths of time, in numbers and in words."""

MIB, GIB = 2**20, 2**30


def amount(size: float) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{-(-int(size) // MIB)} MiB"


def duration(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:.1f} hours"
    if seconds >= 120:
        return f"{seconds / 60:.0f} minutes"
    return counted(max(1, round(seconds)), "second")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
