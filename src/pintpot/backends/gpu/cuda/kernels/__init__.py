"""The Triton kernels. Only the compiler's workers and the interpreter import them.

Upper-case parameters are compile-time constants. ARCH is the GPU's compute capability, or 0 for
the portable fallback, which has no inline PTX.
"""
