"""Sizes of memory, in numbers and in words."""

MIB, GIB = 2**20, 2**30


def amount(size: float) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{-(-int(size) // MIB)} MiB"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
