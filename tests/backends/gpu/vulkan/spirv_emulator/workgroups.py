"""Some workgroups of one dispatch. All the threads that have reached an instruction run it."""

from typing import NamedTuple

import numpy as np

from pintpot.backends.gpu.vulkan.launch import THREADS
from tests.backends.gpu.vulkan.spirv_emulator.arithmetic import OPERATIONS, UNDEFINED
from tests.backends.gpu.vulkan.spirv_emulator.memory import (
    BARRIERS,
    DISPATCH,
    WORKGROUP,
    Accessors,
    Memory,
)
from tests.backends.gpu.vulkan.spirv_emulator.module import ShaderError, Type
from tests.backends.gpu.vulkan.spirv_emulator.variables import Reference, Variable, merge

SHARED_BYTES = 32768


class Pointer(NamedTuple):
    shared: Memory | None  # or else it is a device address
    address: np.ndarray
    type: Type

    def within(self, indices):
        address, kind = self.address, self.type
        for index in indices:
            if kind.kind != "Struct":  # which only ever holds one array
                address = address + index.astype(np.int64) * kind.parts[0].size
            kind = kind.parts[0]
        return Pointer(self.shared, address, kind)


class Workgroups:
    def __init__(self, module, arguments, grid, numbers, width, dispatch, find):
        """`find(addresses, size)` gives each global Memory, its start, and who reaches it."""
        self._module, self._width, self._find, self._count = module, width, find, len(numbers)
        self._group, thread = np.divmod(np.arange(self._count * THREADS), THREADS)
        self._notes = dispatch << DISPATCH | numbers[self._group] << WORKGROUP | thread
        self._visible = self._notes - thread
        self._fenced = np.zeros(thread.size, bool)
        self._everyone, self._values = ~self._fenced, dict(module.constants)
        built_in = {
            "LocalInvocationId": [thread, 0 * thread, 0 * thread],
            "WorkgroupId": np.unravel_index(numbers[self._group], grid, order="F"),
            "SubgroupId": thread // width,
            "SubgroupLocalInvocationId": thread % width,
        }
        for name, value in module.constants.items():
            if getattr(value, "ndim", 0) == 3:
                self._values[name] = value.repeat(thread.size // width, axis=0)
        shared_bytes = 0
        for name, (storage, kind) in module.variables.items():
            if storage == "Workgroup":
                shared_bytes += kind.size
                words = np.full(self._count * kind.size // 4, UNDEFINED, np.uint32)
                self._values[name] = Pointer(
                    Memory(module.names[name], words), np.zeros(1, int), kind
                )
            elif storage == "Input":
                value = np.array(built_in[module.built_in[name]], np.uint32)
                self._values[name] = Reference(Variable(value))
            elif storage == "PushConstant":
                value = [
                    np.frombuffer(arguments[at:][: part.size], part.dtype).reshape(*part.shape, 1)
                    for part, at in zip(kind.parts, kind.shape, strict=True)
                ]
                self._values[name] = Reference(Variable(value))
            else:
                self._values[name] = Reference(Variable(kind.undefined()))
        if shared_bytes > SHARED_BYTES:
            raise ShaderError(f"{shared_bytes} bytes of shared memory")

    def run(self):
        with np.errstate(all="ignore"):
            self._call(self._module.main, self._everyone)

    def _call(self, name, active, *arguments):
        self._values.update(zip(self._module.functions[name].parameters, arguments, strict=True))
        try:
            return self._run(self._module.functions[name], active)
        except ShaderError as error:
            raise ShaderError(f"{self._module.names[name]}: {error}") from None

    def _run(self, function, active):
        """The earliest block that any thread waits at runs next, so branches join again."""
        values, waiting, returned = self._values, {0: {None: active}}, None
        while waiting:
            arrivals = waiting.pop(place := min(waiting))
            active, *others = arrivals.values()
            for more in others:
                active = active | more
            *body, (ending, _, _, targets) = function.blocks[place]
            for name, result, kind, operands in body:
                given = [values.get(each, each) for each in operands]
                if name == "Phi":
                    values[result] = self._phi(function, arrivals, given)
                elif hasattr(self, method := f"_op_{name.lower()}"):
                    values[result] = getattr(self, method)(active, kind, *given)
                else:
                    values[result] = OPERATIONS[name](kind, *given)
            if ending == "ReturnValue":
                value = values[targets[0]]
                returned = value if returned is None else merge(active, value, returned)
            elif ending != "Return":
                for label, threads in self._branches(ending, targets, active):
                    sent = waiting.setdefault(function.places[label], {})
                    sent[place] = sent[place] | threads if place in sent else threads
        return returned

    def _branches(self, ending, targets, active):
        if ending == "Branch":
            return [(targets[0], active)]
        assert ending == "BranchConditional", ending
        condition = self._values[targets[0]]
        chosen = condition if condition.size == 1 else condition[active]
        if chosen.all() or not chosen.any():
            return [(targets[1 if chosen[0] else 2], active)]
        return [(targets[1], active & condition), (targets[2], active & ~condition)]

    def _phi(self, function, arrivals, given):
        found = None
        for value, label in zip(given[::2], given[1::2], strict=True):
            if (threads := arrivals.get(function.places[label])) is not None:
                found = value if found is None else merge(threads, value, found)
        return found

    def _op_functioncall(self, active, kind, name, *arguments):
        return self._call(name, active, *arguments)

    def _op_variable(self, active, kind, storage, value=None):
        if value is None:
            return Reference(Variable(kind.parts[0].undefined()))
        return Reference(Variable(value, active))

    def _op_accesschain(self, active, kind, pointer, *indices):
        return pointer.within(indices)

    def _op_bitcast(self, active, kind, value):
        if kind.kind != "Pointer":
            return value.view(kind.dtype)
        return Pointer(None, value[1].astype(np.int64) << 32 | value[0], kind.parts[0])

    def _places(self, pointer, threads, size, alignment):
        """Yields each Memory that they reach, those that do, their bytes in it, and their notes."""
        address = pointer.address[threads if pointer.address.size > 1 else 0 * threads]
        notes = self._notes[threads]
        if (address % alignment).any():
            raise ShaderError(f"an access that is not aligned to {alignment} bytes")
        if memory := pointer.shared:
            each = memory.words.nbytes // self._count
            if address.min() < 0 or address.max() + size > each:
                raise ShaderError(f"an access outside {memory.name}")
            by = Accessors(notes, notes >> BARRIERS << BARRIERS)
            yield memory, slice(None), address + self._group[threads] * each, by
            return
        for memory, start, own in self._find(address, size):
            by = Accessors(notes[own], self._visible[threads][own])
            yield memory, own, address[own] - start, by

    def _op_load(self, active, kind, pointer, *flags):
        if isinstance(pointer, Reference):
            return pointer.load(active)
        threads, words = np.flatnonzero(active), np.arange(max(kind.size // 4, 1))[:, None]
        found = np.zeros((words.size, active.size), np.uint32)
        for memory, own, at, by in self._places(pointer, threads, kind.size, kind.size):
            found[:, threads[own]] = memory.load(at // 4 + words, by) >> at % 4 * 8
        if kind.size == 2:
            return found[0].astype(kind.dtype)
        return found.view(kind.dtype).reshape(*kind.shape, -1)

    def _op_store(self, active, _, pointer, value, *flags):
        if isinstance(pointer, Reference):
            pointer.store(value, active)
            return
        threads, size, unit = np.flatnonzero(active), pointer.type.size, value.itemsize
        parts = np.broadcast_to(value, (size // unit, active.size))[:, threads].view(f"u{unit}")
        for memory, own, at, by in self._places(pointer, threads, size, size):
            memory.store(at // unit + np.arange(len(parts))[:, None], parts[:, own], by)

    def _op_atomiciadd(self, active, kind, pointer, scope, semantics, value):
        threads, found = np.flatnonzero(active), np.zeros(active.size, kind.dtype)
        ((memory, _, at, by),) = self._places(pointer, threads, 4, 4)
        found[threads] = memory.add(at // 4, np.broadcast_to(value, found.shape)[threads], by)
        return found

    def _together(self, active, count, what):
        """The first thread of each `count` that are active, which must be all of them or none."""
        grouped = active.reshape(-1, count)
        if (grouped != grouped[:, :1]).any():
            raise ShaderError(f"{what} that only some threads reach")
        return np.flatnonzero(grouped[:, 0]) * count

    def _op_memorybarrier(self, active, *_):
        self._fenced |= active

    def _op_controlbarrier(self, active, *_):
        self._together(active, THREADS, "a barrier")
        self._notes = self._notes + (active.astype(np.int64) << BARRIERS)
        fenced = (self._fenced & active).reshape(-1, THREADS).all(axis=1)[self._group]
        self._visible = np.where(fenced, self._notes >> BARRIERS << BARRIERS, self._visible)
        self._fenced &= ~active

    def _op_groupnonuniformshufflexor(self, active, kind, scope, value, distance):
        source = np.arange(active.size) ^ distance
        if (distance >= self._width).any() or (active > active[source]).any():
            raise ShaderError("a shuffle from a thread that is not there")
        return value if value.shape[-1] == 1 else value[..., source]

    def _lines(self, active, pointer, layout, stride, shape, itemsize):
        """A matrix's words as [rows or columns, words of each, subgroups]."""
        threads = self._together(active, self._width, "a matrix's load or store")
        count, length = shape[:: -1 if layout.item() else 1]
        length, stride = length * itemsize, stride.item() * pointer.type.size
        addresses = np.broadcast_to(pointer.address, active.shape).reshape(-1, self._width)
        alignment = min(16, length)
        if stride % alignment or np.ptp(addresses[threads // self._width], axis=1).any():
            raise ShaderError("a matrix whose stride is misaligned, or whose threads disagree")
        size = (count - 1) * stride + length
        ((memory, _, at, by),) = self._places(pointer, threads, size, alignment)
        offsets = np.arange(count)[:, None] * stride + np.arange(0, length, 4)
        return memory, (offsets[..., None] + at) // 4, by, threads // self._width

    def _op_cooperativematrixloadkhr(self, active, kind, pointer, layout, stride, *flags):
        facts = kind.shape, kind.dtype.itemsize
        memory, at, by, subgroups = self._lines(active, pointer, layout, stride, *facts)
        lines = np.ascontiguousarray(memory.load(at, by).transpose(2, 0, 1)).view(kind.dtype)
        found = np.zeros((active.size // self._width, *kind.shape), kind.dtype)
        found[subgroups] = lines.transpose(0, 2, 1) if layout.item() else lines
        return found

    def _op_cooperativematrixstorekhr(self, active, _, pointer, value, layout, stride, *flags):
        shape = value.shape[1:]
        memory, at, by, subgroups = self._lines(active, pointer, layout, stride, shape, 4)
        own = np.broadcast_to(value, (active.size // self._width, *shape))[subgroups].view("u4")
        memory.store(at, own.transpose(2, 1, 0) if layout.item() else own.transpose(1, 2, 0), by)
