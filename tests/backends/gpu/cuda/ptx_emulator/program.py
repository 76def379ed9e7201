"""A kernel's PTX, parsed."""

import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple


class KernelError(Exception):
    """On a GPU, the kernel would fail, hang, or give results that depend on timing."""


class Instruction(NamedTuple):
    run: Callable
    words: tuple[str, ...]  # of its opcode, such as ("add", "s32")
    operands: tuple  # each a string, or a tuple of them for a vector
    guard: str | None  # a predicate, perhaps after "!"
    text: str

    @property
    def type(self):
        return self.words[-1]


class Program(NamedTuple):
    parameters: dict[str, int]  # the bytes of each, in order
    threads: int
    widths: dict[str, int]  # the bits of each register, or 1 for a predicate
    code: list[Instruction]
    labels: dict[str, int]


_IMPLEMENTED = []


def instruction(pattern):
    """Registers a function of (blocks, instruction). `pattern` must match the whole opcode."""

    def register(function):
        _IMPLEMENTED.append((re.compile(pattern.replace(".", r"\.")), function))
        return function

    return register


@cache
def _implementation(opcode):
    for pattern, function in _IMPLEMENTED:
        if pattern.fullmatch(opcode):
            return function
    raise NotImplementedError(f"the PTX emulator does not know {opcode}")


def ptx_in(cubin):
    """Triton assembles with line information, for which a cubin keeps its PTX, as C strings."""
    start = cubin.index(b".visible .entry ")
    return cubin[start : cubin.index(b"$L__func_end", start)].replace(b"\0", b"\n").decode()


def parse(ptx):
    head, _, body = re.sub(r"//.*", "", ptx).partition("{")
    declared = re.findall(r"\.param \.[a-z](\d+)[^,)]* (\w+)", head)
    threads = int(re.search(r"\.reqntid (\d+)", head)[1])
    program = Program({name: int(bits) // 8 for bits, name in declared}, threads, {}, [], {})
    for statement in body.split(";"):
        # Braces at the start only open or close a scope of inline assembly.
        start = re.match(r"([\s{}]|[$\w]+:)*", statement)
        for label in re.findall(r"([$\w]+):", start[0]):
            program.labels[label] = len(program.code)
        text = " ".join(statement[start.end() :].split())
        if text.startswith(".reg"):
            program.widths.update(_registers(text))
        elif text and not text.startswith(".pragma"):
            program.code.append(_instruction(text))
    return program


def _registers(text):
    bits, names = re.fullmatch(r"\.reg ?\.[a-z]+(\d*) (.*)", text).groups()
    for name, count in re.findall(r"([%\w]+)(?:<(\d+)>)?", names):
        for each in [f"{name}{number}" for number in range(int(count))] if count else [name]:
            yield each, int(bits or 1)


def _instruction(text):
    guard, opcode, rest = re.fullmatch(r"(?:@(\S+) )?(\S+) ?(.*)", text).groups()
    operands = tuple(
        tuple(each[1:-1].split(",")) if each[0] == "{" else each
        for each in re.findall(r"\{[^}]*\}|[^,]+", rest.replace(" ", ""))
    )
    return Instruction(_implementation(opcode), tuple(opcode.split(".")), operands, guard, text)
