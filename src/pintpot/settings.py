"""How to load and run one model. Names follow llama-server's long flags."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    """None means that pintpot chooses."""

    model: str
    alias: str | None = None
    device: str = "auto"  # auto, cpu, or reference (numpy: slow, for checking)
    ctx_size: int | None = None  # tokens that one request can use, from a pool that all share
    threads: int | None = None
    parallel: int = 4  # requests that run at once
    ubatch_size: int = 1024  # prompt tokens read in one step
    cache_type_k: str = "f16"
    cache_type_v: str = "f16"
    cache_ram: int = 768  # MiB of recurrent snapshots kept for later requests
    mmap: bool = True
