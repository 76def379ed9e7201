"""Each instruction as a function of its result's type and its operands."""

from functools import reduce

import numpy as np

UNDEFINED = 0x7FFF7FFF
"""A NaN as one float or as two halves, and too large for an index."""

OPERATIONS = {}


def _on(letter, **functions):
    """Integer instructions choose their operands' sign, whatever their types say."""

    def operation(function):
        def run(kind, *operands):
            if letter:
                operands = [each.view(f"{letter}{each.itemsize}") for each in operands]
            return function(*operands).astype(kind.dtype, copy=False)

        return run

    OPERATIONS.update({name: operation(function) for name, function in functions.items()})


def _within(function, defined):
    return lambda a, b: np.where(defined(b), function(a, b), UNDEFINED)


def _shift(function):
    return _within(function, lambda count: count.view("u4") < 32)


def _same(x):
    return x


def _bytes(words, dtype):
    """[threads] words as [parts, threads]."""
    return np.ascontiguousarray(words)[:, None].view(dtype).T


def _field(x, offset, count):
    return x << (32 - offset - count) >> (32 - count)


_on("u", IAdd=np.add, ISub=np.subtract, IMul=np.multiply, UMin=np.minimum, UMax=np.maximum)
_on("u", UDiv=_within(np.floor_divide, _same), UMod=_within(np.remainder, _same), UClamp=np.clip)
_on("u", BitwiseAnd=np.bitwise_and, BitwiseOr=np.bitwise_or, BitwiseXor=np.bitwise_xor)
_on("u", ShiftLeftLogical=_shift(np.left_shift), ShiftRightLogical=_shift(np.right_shift))
_on("u", IEqual=np.equal, INotEqual=np.not_equal, ULessThan=np.less, UGreaterThan=np.greater)
_on("u", ULessThanEqual=np.less_equal, UGreaterThanEqual=np.greater_equal, Not=np.invert)
_on("u", ConvertUToF=_same, UConvert=_same, BitFieldUExtract=_field)
_on("u", UnpackHalf2x16=lambda x: _bytes(x, "f2"), UnpackUnorm4x8=lambda x: _bytes(x, "u1") / 255)
_on("i", SNegate=np.negative, SMax=np.maximum, SMin=np.minimum, ConvertSToF=_same)
_on("i", SLessThan=np.less, SGreaterThan=np.greater, SGreaterThanEqual=np.greater_equal)
_on("i", ShiftRightArithmetic=_shift(np.right_shift), BitFieldSExtract=_field)
_on("", FAdd=np.add, FSub=np.subtract, FMul=np.multiply, FDiv=np.divide, FNegate=np.negative)
_on("", FMin=np.fmin, FMax=np.fmax, FClamp=np.clip, FAbs=np.abs, FSign=np.sign)
_on("", Exp=np.exp, Exp2=np.exp2, Log=np.log, Log2=np.log2, Sin=np.sin, Cos=np.cos, Tanh=np.tanh)
_on("", Sqrt=np.sqrt, InverseSqrt=lambda x: 1 / np.sqrt(x), Round=np.rint, RoundEven=np.rint)
_on("", FOrdEqual=np.equal, FOrdLessThan=np.less, FOrdGreaterThan=np.greater)
_on("", FOrdLessThanEqual=np.less_equal, FOrdGreaterThanEqual=np.greater_equal)
_on("", LogicalOr=np.logical_or, LogicalAnd=np.logical_and, LogicalNot=np.logical_not)
_on("", LogicalEqual=np.equal, All=lambda x: x.all(axis=0), Dot=lambda a, b: (a * b).sum(axis=0))
_on("", ConvertFToS=_same, ConvertFToU=_same, VectorTimesScalar=np.multiply)
_on("", PackHalf2x16=lambda x: np.ascontiguousarray(x.T, "f2").view("u4")[:, 0])


def select(condition, a, b):
    if isinstance(a, list):
        return [select(condition, *pair) for pair in zip(a, b, strict=True)]
    return np.where(condition, a, b)


def stack(rows):
    return np.array(rows if len({row.size for row in rows}) == 1 else np.broadcast_arrays(*rows))


def _construct(kind, *parts):
    if kind.kind == "Vector":
        return stack([row for part in parts for row in np.atleast_2d(part)])
    if kind.kind == "CooperativeMatrixKHR":
        return np.full((1, *kind.shape), parts[0].item(), kind.dtype)
    return list(parts)


def _halves(wide):
    return wide.astype("u4"), (wide >> 32).astype("u4")


def _integer_dot(kind, a, b, layout):
    assert layout == "PackedVectorFormat4x8Bit"
    return (_bytes(a, "i1").astype("i4") * _bytes(b, "i1")).sum(axis=0, dtype=kind.dtype)


def _element(kind, vector, index):
    choices = np.broadcast_arrays(*vector, kind.undefined())
    return np.choose(np.minimum(index.view("u4"), len(vector)).astype(int), choices)


OPERATIONS |= {
    "Bitcast": lambda kind, x: x.view(kind.dtype),
    "Select": lambda kind, condition, a, b: select(condition, a, b),
    "CompositeConstruct": _construct,
    "CompositeExtract": lambda kind, x, *path: reduce(lambda x, at: x[int(at)], path, x),
    "VectorShuffle": lambda kind, a, b, *picks: stack([[*a, *b][int(at)] for at in picks]),
    "VectorExtractDynamic": _element,
    "MatrixTimesScalar": lambda kind, columns, x: [column * x for column in columns],
    "MatrixTimesVector": lambda kind, columns, x: sum(map(np.multiply, columns, x)),
    "IAddCarry": lambda kind, a, b: list(_halves(a.astype("u8") + b)),
    "UMulExtended": lambda kind, a, b: list(_halves(a.astype("u8") * b)),
    "SDot": _integer_dot,
    "CooperativeMatrixMulAddKHR": lambda kind, a, b, c: a.astype("f4") @ b.astype("f4") + c,
}
