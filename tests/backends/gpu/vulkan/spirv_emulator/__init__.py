"""Runs the compiled shaders, every thread of them, in numpy.

It shows what lavapipe cannot: subgroups of 32 and 64, cooperative matrices of 16 by 16, races,
barriers that only some threads reach, and accesses that are misaligned or out of bounds. Whatever
SPIR-V leaves undefined is a NaN or an absurd integer.

    module.py       parses what `spirv-dis` prints
    arithmetic.py   the instructions that touch no memory
    variables.py    each thread's own variables
    memory.py       shared and global memory: their bounds, and races
    workgroups.py   runs some workgroups in step
    device.py       all that in place of lavapipe's dispatches

A value's last axis is the threads, or has one element if they all agree. Vectors have one axis
before it. Matrices, arrays and structures are lists. A cooperative matrix is [subgroups, M, N].
"""
