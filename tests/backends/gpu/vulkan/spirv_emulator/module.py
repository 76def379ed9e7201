"""A shader whose constants have been set, as types, constants and functions."""

import subprocess
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tests.backends.gpu.vulkan.spirv_emulator.arithmetic import OPERATIONS, UNDEFINED
from tests.support import lavapipe


class ShaderError(AssertionError):
    pass


class Type(NamedTuple):
    kind: str  # its instruction, less "OpType"
    dtype: np.dtype | None = None  # of its scalars
    parts: tuple = ()  # the types of its members, or the one type of its elements
    shape: tuple = ()

    @property
    def size(self):
        """In bytes. No shader keeps a type with padding in memory."""
        return self.parts[0].size * self.shape[0] if self.parts else self.dtype.itemsize

    def undefined(self):
        if self.kind == "Struct":
            return [part.undefined() for part in self.parts]
        if self.kind in ("Array", "Matrix"):
            return [self.parts[0].undefined()] * self.shape[0]
        shape = (1, *self.shape) if len(self.shape) == 2 else (*self.shape, 1)
        return np.full(shape, np.nan if self.dtype.kind == "f" else UNDEFINED).astype(self.dtype)


class Instruction(NamedTuple):
    name: str
    result: str | None
    type: Type | None
    operands: list


class Function(NamedTuple):
    parameters: list
    blocks: list  # of instructions. The compiler puts a branch's blocks before its merge
    places: dict  # of each label's block


class Module:
    def __init__(self, code):
        line = [lavapipe.PREFIX / "bin/spirv-dis", "--raw-id", "--no-header", "-"]
        text = subprocess.run(line, input=code, capture_output=True, check=True).stdout.decode()
        self.types, self.constants, self.functions, self.names = {}, {}, {}, {}
        self.variables, self.built_in, self.offsets = {}, {}, defaultdict(list)
        self._function = None
        for words in map(str.split, text.splitlines()):
            result, words = (words[0], words[2:]) if "=" in words[1:2] else (None, words)
            name, operands = words[0].removeprefix("Op"), words[1:]
            if name.startswith("Type") and result:
                self.types[result] = self._type(name.removeprefix("Type"), result, operands)
                continue
            kind = self.types.get(operands[0]) if result and operands else None
            self._add(Instruction(name, result, kind, operands[bool(kind) :]))

    def _type(self, kind, result, operands):
        parts = tuple(self.types[each] for each in operands if each in self.types)
        if kind in ("Int", "Float"):
            letter = "f" if kind == "Float" else "ui"[int(operands[1])]
            return Type(kind, np.dtype(f"{letter}{int(operands[0]) // 8}"))
        if kind in ("Vector", "Matrix", "Array"):
            count = self.constants[operands[1]].item() if kind == "Array" else int(operands[1])
            return Type(kind, parts[0].dtype, parts, (count,))
        if kind == "CooperativeMatrixKHR":
            shape = tuple(self.constants[each].item() for each in operands[2:4])
            return Type(kind, parts[0].dtype, parts, shape)
        if kind == "Struct":
            return Type(kind, None, parts, tuple(self.offsets[result]))
        return Type(kind, np.dtype(bool), parts)

    def _add(self, instruction):
        name, result, kind, operands = instruction
        if name == "Function":
            self._function = self.functions[result] = Function([], [], {})
        elif name == "FunctionParameter":
            self._function.parameters.append(result)
        elif name == "Label":
            self._function.places[result] = len(self._function.blocks)
            self._function.blocks.append([])
        elif self._function:
            if name == "ExtInst":
                instruction = Instruction(operands[1], result, kind, operands[2:])
            if name not in ("SelectionMerge", "LoopMerge", "FunctionEnd"):
                self._function.blocks[-1].append(instruction)
        elif name == "EntryPoint":
            self.main = operands[1]
        elif name == "Name":
            self.names[operands[0]] = operands[1].strip('"').partition("(")[0]
        elif name == "Decorate" and operands[1] == "BuiltIn":
            self.built_in[operands[0]] = operands[2]
        elif name == "MemberDecorate" and operands[2] == "Offset":
            self.offsets[operands[0]].append(int(operands[3]))
        elif name == "Variable":
            self.variables[result] = operands[0], kind.parts[0]
        elif "Constant" in name:
            self.constants[result] = self._constant(name.partition("Constant")[2], kind, operands)

    def _constant(self, form, kind, operands):
        if form in ("True", "False"):
            return np.array([form == "True"])
        if not form:
            text = operands[0]
            if kind.dtype.kind != "f":
                return np.array([int(text)], kind.dtype)
            return np.array([float.fromhex(text) if "x" in text else float(text)], kind.dtype)
        name = operands.pop(0) if form == "Op" else "CompositeConstruct"
        with np.errstate(all="ignore"):
            return OPERATIONS[name](kind, *(self.constants[each] for each in operands))
