"""Runs the PTX that Triton compiles, every thread of it, in numpy.

It shows what Triton's interpreter cannot: a misaligned access, a barrier that only some threads
reach, and races within a block and between blocks. It does not run the assembler's machine code,
and its approximate functions (ex2, sin, rsqrt) are exact and keep denormals.

    program.py      parses PTX, and refuses any instruction that nothing here implements
    blocks.py       the registers and the shared memory of some blocks that run in step
    arithmetic.py, warps.py, transfers.py, control.py       the instructions
    memory.py       global memory, and its bounds
    races.py        finds accesses that nothing orders
    grid.py         runs one launch
    device.py       all that as a `Device` of the GPU back end
"""
