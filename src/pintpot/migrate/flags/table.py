"""Every flag that a command takes: pintpot's own, and other servers'."""

from dataclasses import replace

from pintpot.migrate.flags import llama_cpp, vllm
from pintpot.options.command_flags import OWN
from pintpot.options.lookup import FlagTable

FOREIGN = llama_cpp.HONOURED + vllm.HONOURED
DECLINED = llama_cpp.DECLINED + vllm.DECLINED

BY_KEY = {flag.key: flag for flag in reversed(OWN + FOREIGN) if flag.key}
"""The flag that each key is written with."""

# For our own flags that take more kinds of value in other servers.
_READERS = {
    "spec_type": llama_cpp.spec_type,
    "spec_draft_model": llama_cpp.draft_model,
    "rope_scaling": vllm.rope_scaling,
}
_OWN = [replace(flag, read=_READERS.get(flag.key, flag.read)) for flag in OWN]

TABLE = FlagTable(_OWN, FOREIGN, DECLINED, llama_cpp.VARIABLES | vllm.VARIABLES)
