"""The few instructions that Triton does not reach by itself, each beside its portable fallback."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

DP4A = constexpr("dp4a.s32.s32 $0, $1, $2, $3;")
PERMUTE = constexpr("prmt.b32 $0, $1, $2, $3;")
LOAD_WORD = constexpr("ld.global.nc.b32 $0, [$1];")
LOAD_PAIR = constexpr("ld.global.nc.v2.b32 {$0, $1}, [$2];")
MOVE = constexpr("mov.b32 $0, $1;")
SINE = constexpr("sin.approx.f32 $0, $1;")
COSINE = constexpr("cos.approx.f32 $0, $1;")
# 0x64xx is the float16 1024 + xx, so placing a byte there converts it.
WIDEN = constexpr("""{
.reg .b32 biased, low, high, bias;
xor.b32 biased, $4, 0x80808080;
mov.b32 bias, 0x64806480;
prmt.b32 low, biased, 0x64646464, 0x4140;
prmt.b32 high, biased, 0x64646464, 0x4342;
sub.f16x2 low, low, bias;
sub.f16x2 high, high, bias;
fma.rn.f16x2 low, low, $5, $6;
fma.rn.f16x2 high, high, $5, $6;
mov.b32 {$0, $1}, low;
mov.b32 {$2, $3}, high;
}""")


@triton.jit
def gdc_launch_dependents(ARCH: constexpr) -> None:
    """Programmatic dependent launch: the next kernel may start, and read its weights."""
    if ARCH >= 90:
        tl.inline_asm_elementwise(
            "griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1
        )


@triton.jit
def gdc_wait(ARCH: constexpr) -> None:
    """A kernel that may start early calls this before it writes, or reads any activation."""
    if ARCH >= 90:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def trap(ARCH: constexpr) -> None:
    """Fails the launch."""
    if ARCH:
        tl.inline_asm_elementwise("trap; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def signed_byte(word: tensor, BYTE: constexpr) -> tensor:
    return (word << (24 - 8 * BYTE)) >> 24


@triton.jit
def dp4a(a: tensor, b: tensor, total: tensor, ARCH: constexpr) -> tensor:
    """total + the four products of a's and b's signed bytes"""
    if ARCH:
        total = tl.inline_asm_elementwise(DP4A, "=r,r,r,r", [a, b, total], tl.int32, True, 1)
    else:
        for byte in tl.static_range(4):
            total += signed_byte(a, byte) * signed_byte(b, byte)
    return total


@triton.jit
def permute(low: tensor, high: tensor, picks: tensor, ARCH: constexpr) -> tensor:
    """Four of the eight bytes of two words, picked by the low four nibbles, each under 8."""
    if ARCH:
        out = tl.inline_asm_elementwise(PERMUTE, "=r,r,r,r", [low, high, picks], tl.int32, True, 1)
    else:
        out = tl.zeros_like(picks)
        for byte in tl.static_range(4):
            pick = picks >> (4 * byte)
            out |= ((tl.where((pick & 4) != 0, high, low) >> (8 * (pick & 3))) & 255) << (8 * byte)
    return out


@triton.jit
def gather_word(words: tensor, ARCH: constexpr) -> tensor:
    """tl.load would choose a layout of its own for these, and go there through shared memory."""
    if ARCH:
        out = tl.inline_asm_elementwise(LOAD_WORD, "=r,l", [words], tl.int32, True, 1)
    else:
        out = tl.load(words)
    return out


@triton.jit
def gather_pair(words: tensor, ARCH: constexpr) -> tuple[tensor, tensor]:
    if ARCH:
        a, b = tl.inline_asm_elementwise(
            LOAD_PAIR, "=r,=r,l", [words], (tl.int32, tl.int32), True, 1
        )
    else:
        a, b = tl.load(words), tl.load(words + 1)
    return a, b


@triton.jit
def sine_and_cosine(angle: tensor, ARCH: constexpr) -> tuple[tensor, tensor]:
    """Only for angles from -pi to pi. tl.sin keeps a stack frame for larger ones."""
    if ARCH:
        sine = tl.inline_asm_elementwise(SINE, "=f,f", [angle], tl.float32, True, 1)
        cosine = tl.inline_asm_elementwise(COSINE, "=f,f", [angle], tl.float32, True, 1)
    else:
        sine, cosine = tl.sin(angle), tl.cos(angle)
    return sine, cosine


@triton.jit
def opaque(halves: tensor, ARCH: constexpr) -> tensor:
    """Costs nothing, and keeps Triton from folding a reshape or a transpose into shared memory.

    It fails on the first, and after the second stores two bytes at a time."""
    if ARCH:
        halves = tl.inline_asm_elementwise(MOVE, "=r,r", [halves], tl.float16, True, 2)
    return halves


@triton.jit
def _twice(half: tensor) -> tensor:
    return half.to(tl.uint16, bitcast=True).to(tl.int32) * 0x10001


@triton.jit
def widen(words: tensor, scale: tensor, offset: tensor, ARCH: constexpr) -> tensor:
    """Each signed byte * scale + offset, in float16, on two new axes of length two."""
    if ARCH:
        a, b, c, d = tl.inline_asm_elementwise(
            WIDEN,
            "=h,=h,=h,=h,r,r,r",
            [words, _twice(scale), _twice(offset)],
            (tl.float16, tl.float16, tl.float16, tl.float16),
            True,
            1,
        )
    else:
        a = signed_byte(words, 0).to(tl.float16) * scale + offset
        b = signed_byte(words, 1).to(tl.float16) * scale + offset
        c = signed_byte(words, 2).to(tl.float16) * scale + offset
        d = signed_byte(words, 3).to(tl.float16) * scale + offset
    return tl.join(tl.join(a, c), tl.join(b, d))
