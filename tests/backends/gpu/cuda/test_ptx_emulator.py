"""The emulator itself, on short kernels. Each fault is one change to a kernel that is sound."""

import numpy as np
import pytest

from tests.backends.gpu.cuda.ptx_emulator.grid import Grid
from tests.backends.gpu.cuda.ptx_emulator.memory import GlobalMemory
from tests.backends.gpu.cuda.ptx_emulator.program import KernelError, parse

THREADS = np.arange(64)
START = """
.visible .entry test(.param .u64 words) .reqntid 64 {
.reg .pred first, p;
.reg .b32 tid, block, x, y, z;
.reg .b64 base, own;
ld.param.b64 base, [words];
mov.u32 tid, %tid.x;
mov.u32 block, %ctaid.x;
setp.eq.b32 first, tid, 0;
mad.lo.s32 x, block, 64, tid;
mad.wide.s32 own, x, 4, base;
"""

DOUBLE = "ld.global.b32 x, [own + 0]; add.s32 x, x, x; st.global.b32 [own], x; ret;"

REVERSE = """
shl.b32 x, tid, 2; st.shared.b32 [x], tid;
bar.sync 0; // written
xor.b32 y, x, 252; ld.shared.b32 y, [y];
bar.sync 0; // read
st.shared.b32 [x], y; st.global.b32 [own], y; ret;
"""

# Blocks 0 and 1 store, and count in word 255. Block 2 waits, and adds up what they stored.
HAND_OVER = """
setp.eq.b32 p, block, 2; @p bra wait;
st.global.b32 [own], tid;
bar.sync 0; // stored
@first atom.global.gpu.release.add.u32 z, [base + 1020], 1;
ret;
wait:
bar.sync 0;
@first ld.global.gpu.acquire.b32 x, [base + 1020];
@first st.shared.b32 [global_smem], x;
bar.sync 0;
ld.shared.b32 x, [global_smem]; setp.lt.s32 p, x, 2; @p bra wait;
ld.global.b32 y, [own + -512]; ld.global.b32 z, [own + -256];
add.s32 y, y, z; st.global.b32 [own], y; ret;
"""


class Gpu:
    def __init__(self):
        self.memory = GlobalMemory()
        self.words = self.memory.allocate(1024).view(np.int32)
        self.words[:64] = 100 + THREADS

    def run(self, body, blocks=1, unfinished=None):
        address = self.words.ctypes.data.to_bytes(8, "little")
        grid = Grid(parse(START + body), (blocks, 1, 1), 256, [address], self.memory, unfinished)
        return grid.run()


def results(body, blocks=1):
    """The last block's words."""
    gpu = Gpu()
    gpu.run(body, blocks)
    return gpu.words[64 * blocks - 64 :][:64].tolist()


def test_the_sound_kernels_give_their_results():
    assert results(DOUBLE) == list(200 + 2 * THREADS)
    assert results(REVERSE) == list(63 - THREADS)
    assert results(HAND_OVER, 3) == list(2 * THREADS)


@pytest.mark.parametrize(
    ("body", "old", "new", "message"),
    [
        (DOUBLE, "own + 0", "own + 2", "4 bytes is misaligned, at `ld.global"),
        (DOUBLE, "b32 x, [own + 0]", "v2.b32 {x, y}, [own]", "8 bytes is misaligned"),
        (DOUBLE, "own + 0", "own + 772", "outside every allocation"),
        (DOUBLE, "own + 0", "own + -4", "outside every allocation"),
        (DOUBLE, "own + 0", "own + 4", "a race between a block's threads"),
        (DOUBLE, "[own], x", "[base], x", "a race between a block's threads"),
        (DOUBLE, "ret", "@first trap; ret", "traps"),
        (REVERSE, "bar.sync 0; // written", "", "in shared memory, a race.*`st.* and `ld"),
        (REVERSE, "bar.sync 0; // read", "", "in shared memory, a race.*`ld.* and `st"),
        (REVERSE, "[y]", "[y + 4]", "outside the block's shared memory"),
        (REVERSE, "[y]", "[y + 1]", "misaligned"),
        (REVERSE, "bar.sync 0; // read", "@first bra on; bar.sync 0; on:", "only some"),
        (HAND_OVER, "@p bra wait;\nld", "ld", "a race between blocks"),
        (HAND_OVER, "x, 2", "x, 1", "a race between blocks"),
        (HAND_OVER, "x, 2", "x, 3", "block 2 waits for ever"),
        (HAND_OVER, "bar.sync 0; // stored", "", "a race between blocks"),
        (HAND_OVER, "release", "relaxed", "a race between blocks"),
        (HAND_OVER, "acquire", "relaxed", "a race between blocks"),
        (HAND_OVER, "wait:", "wait: ld.global.b32 y, [own + -512];", "a race between blocks"),
        (HAND_OVER, "ld.global.b32 y", "ld.global.nc.b32 y", "not coherent"),
        (HAND_OVER, "block, 2", "block, 0", "waits for a later one"),
    ],
)
def test_each_fault_is_caught(body, old, new, message):
    assert body.count(old) == 1
    with pytest.raises(KernelError, match=message):
        results(body.replace(old, new), 3 if body is HAND_OVER else 1)


def test_a_racing_load_passes_only_if_its_value_is_dropped():
    body = "ld.global.b32 x, [base]; add.s32 x, x, 1; @first st.global.b32 [base], x;"
    assert results(f"{body} ret;")[0] == 101
    with pytest.raises(KernelError, match="a race between a block's threads"):
        results(f"{body} st.global.b32 [own + 256], x; ret;")


def test_a_warps_copies_of_a_float_may_differ_only_by_rounding():
    body = """
    and.b32 x, tid, 32; shl.b32 y, tid, {}; add.s32 y, y, 0x3F800000; st.shared.b32 [x], y; ret;
    """
    results(body.format(0))
    with pytest.raises(KernelError, match="in shared memory, a race"):
        results(body.format(16))


def test_a_warps_barrier_orders_only_that_warp():
    body = REVERSE.replace("bar.sync 0", "bar.warp.sync -1")
    assert results(body.replace("252", "124")) == list(THREADS ^ 31)
    with pytest.raises(KernelError, match="in shared memory, a race"):
        results(body)


def test_threads_that_part_meet_again_at_a_barrier():
    body = """
    mov.b32 y, 0; more: add.s32 y, y, 1; setp.lt.s32 p, y, tid; @p bra more;
    bar.sync 0; st.global.b32 [own], y; ret;
    """
    assert results(body) == list(np.maximum(THREADS, 1))


def test_an_asynchronous_copy_arrives_only_once_awaited():
    body = """
    shl.b32 x, tid, 2; cp.async.ca.shared.global [x], [own], 4, 4; cp.async.commit_group;
    cp.async.wait_group {}; ld.shared.b32 y, [x]; st.global.b32 [own], y; ret;
    """
    assert results(body.format(0)) == list(100 + THREADS)
    assert results(body.format(1)) == [-1] * 64


def test_an_overlapped_launch_must_wait_before_it_loads_or_stores():
    gpu = Gpu()
    stores = gpu.run(DOUBLE)
    gpu.run(f"ld.global.b32 y, [own + 256]; griddepcontrol.wait; {DOUBLE}", unfinished=stores)
    for early in ("ld.global.b32 y, [own];", "st.global.b32 [own + 256], tid;"):
        with pytest.raises(KernelError, match="does not wait for the launch before"):
            gpu.run(f"{early} griddepcontrol.wait; ret;", unfinished=stores)
    between = gpu.run("griddepcontrol.launch_dependents; griddepcontrol.wait; ret;", 1, stores)
    with pytest.raises(KernelError, match="does not wait for the launch before"):
        gpu.run("ld.global.b32 y, [own]; griddepcontrol.wait; ret;", unfinished=between)


@pytest.mark.parametrize("opcode", ["vote.sync.any.pred", "add.sat.s32", "cvt.rz.f16.f32"])
def test_an_unknown_instruction_is_refused_even_if_it_never_runs(opcode):
    with pytest.raises(NotImplementedError, match=f"does not know {opcode}"):
        results(f"ret; {opcode} x, y;")
