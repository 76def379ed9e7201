import mmap
import resource
import sys
from pathlib import Path

import numpy as np
import pytest

from pintpot.backends.cpu import lock


def locked_bytes():
    return 1024 * int(Path("/proc/self/status").read_text().split("VmLck:")[1].split()[0])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_locking_takes_every_page_of_the_arrays_or_none(tmp_path):
    size = 4 * mmap.PAGESIZE
    if 0 <= resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] < 2 * size:
        pytest.skip("this process may not lock memory")
    whole, cut = (np.memmap(tmp_path / name, np.uint8, "w+", shape=size) for name in "ab")
    (tmp_path / "b").write_bytes(b"")  # pages past a file's end cannot be read in
    before = locked_bytes()
    with pytest.raises(OSError, match="Errno"):
        lock([whole, cut])
    assert locked_bytes() == before
    lock([whole[:0], whole[100:-100]])
    assert locked_bytes() == before + size
