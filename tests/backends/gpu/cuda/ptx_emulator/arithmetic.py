"""Instructions that each thread computes from its own registers."""

import numpy as np

from tests.backends.gpu.cuda.ptx_emulator.blocks import DTYPES
from tests.backends.gpu.cuda.ptx_emulator.program import instruction

INTEGER, BITS, FLOAT = "[su](16|32|64)", "b(16|32|64)", "f(16|32|64|16x2|32x2)"
_NAN = np.uint32(0x7FFFFFFF).view(np.float32)


def _divide(a, b):
    """Integers round toward zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_PLAIN = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: (a.astype(np.float64) * b + c).astype(a.dtype),
    "div": _divide,
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "popc": np.bitwise_count,
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
    "rsqrt": lambda a: 1 / np.sqrt(a),
}
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def pieces(value, dtype):
    """On a new last axis."""
    return value[..., None].view(dtype)


def _sources(blocks, ins):
    return [blocks.read(operand, ins.type) for operand in ins.operands[1:]]


def _canonical(value):
    """A GPU computes only one NaN, where a CPU keeps the bits of an operand."""
    return np.where(np.isnan(value), _NAN, value) if value.dtype == np.float32 else value


def _joined(high, low):
    return high.astype(np.uint64) << 32 | low


@instruction(f"({'|'.join(_PLAIN)})(.rn|.approx|.full|.ftz|.lo)*.({INTEGER}|{BITS}|{FLOAT}|pred)")
def plain(blocks, ins):
    function, values = _PLAIN[ins.words[0]], _sources(blocks, ins)
    if ins.type.endswith("x2"):
        pairs = _canonical(function(*(pieces(each, DTYPES[ins.type[:3]]) for each in values)))
        blocks.write(ins.operands[0], np.ascontiguousarray(pairs).view(DTYPES[ins.type])[..., 0])
    else:
        blocks.write(ins.operands[0], _canonical(function(*values)))


@instruction("(mul|mad).(wide|hi).[su](16|32)")
def multiply_wide(blocks, ins):
    target, a, b, *addend = ins.operands
    bits = int(ins.type[1:])
    kind = f"{ins.type[0]}{2 * bits}"
    value = blocks.read(a, ins.type).astype(DTYPES[kind]) * blocks.read(b, ins.type)
    if ins.words[1] == "hi":
        value, kind = (value >> bits).astype(DTYPES[ins.type]), ins.type
    blocks.write(target, value + blocks.read(addend[0], kind) if addend else value)


@instruction("dp4a.s32.s32")
def dot_bytes(blocks, ins):
    a, b, total = _sources(blocks, ins)
    for shift in (24, 16, 8, 0):
        total = total + (a << shift >> 24) * (b << shift >> 24)
    blocks.write(ins.operands[0], total)


@instruction(f"mov.({INTEGER}|{BITS}|f32|pred)")
def move(blocks, ins):
    target, source = ins.operands
    if isinstance(target, tuple):
        parts = pieces(blocks.read(source, ins.type), f"u{int(ins.type[1:]) // 8 // len(target)}")
        for index, register in enumerate(target):
            blocks.write(register, parts[..., index])
    elif isinstance(source, tuple):
        bits = int(ins.type[1:]) // len(source)
        parts = [blocks.read(each, f"b{bits}").astype(DTYPES[ins.type]) for each in source]
        blocks.write(target, sum(part << bits * index for index, part in enumerate(parts)))
    else:
        blocks.write(target, blocks.read(source, ins.type))


@instruction(f"selp.({INTEGER}|{BITS}|f32)")
def select(blocks, ins):
    target, a, b, condition = ins.operands
    values = blocks.read(a, ins.type), blocks.read(b, ins.type)
    blocks.write(target, np.where(blocks.read(condition, "pred"), *values))


@instruction(f"setp.(({'|'.join(_COMPARISONS)})u?|nan|num)(.ftz)?.({INTEGER}|{BITS}|f16|f32)")
def compare(blocks, ins):
    (a, b), relation = _sources(blocks, ins), ins.words[1]
    if ins.type[0] != "f":
        holds = _COMPARISONS[relation](a, b)
    else:
        if_unordered = relation == "nan" or relation.endswith("u")
        ordered = _COMPARISONS.get(relation[:2], lambda *_: relation == "num")(a, b)
        holds = np.where(np.isnan(a) | np.isnan(b), if_unordered, ordered)
    blocks.write(ins.operands[0], holds)


@instruction("cvt(.rn|.r[nzmp]i)?(.ftz)?(.[su](8|16|32|64)|.f16|.f32|.f64){2}|cvt.f32.bf16")
def convert(blocks, ins):
    (value,), target = _sources(blocks, ins), DTYPES[ins.words[-2]]
    if ins.type == "bf16":
        value = (value.astype(np.uint32) << 16).view(np.float32)
    if ins.words[1] in _ROUNDINGS:
        value = _ROUNDINGS[ins.words[1]](value)
    if value.dtype.kind == "f" and target.kind != "f":
        limits = np.iinfo(target)
        value = np.nan_to_num(value.astype(np.longdouble)).clip(limits.min, limits.max)
    blocks.write(ins.operands[0], value.astype(target))


@instruction("cvt.rn.f16x2.f32")
def convert_pair(blocks, ins):
    high, low = (value.astype(np.float16).view(np.uint16) for value in _sources(blocks, ins))
    blocks.write(ins.operands[0], high.astype(np.uint32) << 16 | low)


@instruction(f"(shl|shr).({INTEGER}|{BITS})")
def shift(blocks, ins):
    """As in PTX, numpy shifts every bit out when the count reaches the width."""
    target, value, count = ins.operands
    value = blocks.read(value, ins.type)
    count = np.minimum(blocks.read(count, "u32"), 64).astype(value.dtype)
    blocks.write(target, value << count if ins.words[0] == "shl" else value >> count)


@instruction("shf.[lr].(wrap|clamp).b32")
def funnel_shift(blocks, ins):
    low, high, count = _sources(blocks, ins)
    both, count = _joined(high, low), count & 31 if "wrap" in ins.words else np.minimum(count, 32)
    blocks.write(ins.operands[0], both << count >> 32 if ins.words[1] == "l" else both >> count)


@instruction("bfe.[su](32|64)")
def extract_bits(blocks, ins):
    target, value, first, length = ins.operands
    above = max(int(ins.type[1:]) - int(first) - int(length), 0)
    blocks.write(target, blocks.read(value, ins.type) << above >> above + int(first))


@instruction("bfi.b(32|64)")
def insert_bits(blocks, ins):
    field, base, first, length = _sources(blocks, ins)
    place = (1 << length) - 1 << first
    blocks.write(ins.operands[0], base & ~place | field << first & place)


@instruction("prmt.b32")
def permute(blocks, ins):
    low, high, picks = _sources(blocks, ins)
    both, result = _joined(high, low), 0
    for index in range(4):
        pick = picks >> 4 * index
        byte = (both >> 8 * (pick & 7)).astype(np.uint32) & 255
        if (pick & 8).any():  # the byte's sign fills it
            byte = np.where(pick & 8, (byte >> 7) * 255, byte)
        result = result | byte << 8 * index
    blocks.write(ins.operands[0], result)
