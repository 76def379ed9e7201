"""Runs llama.cpp for the benchmark, in any Python that has llama-cpp-python.

Prints a line when loaded. Then, for each line {"prompt": ids, "decode": ids}, prints the seconds
that each part took.
"""

import json
import platform
import sys
import time

import llama_cpp


def main(model: str, threads: int, ctx_size: int, ubatch_size: int) -> None:
    llm = llama_cpp.Llama(
        model,
        n_ctx=ctx_size,
        n_batch=max(2048, ubatch_size),
        n_ubatch=ubatch_size,
        n_threads=threads,
        n_threads_batch=threads,
        flash_attn=True,
        verbose=False,
    )
    features = llama_cpp.llama_print_system_info().decode()
    if platform.machine().lower() in ("x86_64", "amd64") and "AVX2 = 1" not in features:
        sys.exit(f"This llama.cpp was built without AVX2, so it is no fair rival: {features}")
    print(json.dumps({"version": llama_cpp.__version__}), flush=True)
    for line in sys.stdin:
        work = json.loads(line)
        llm.reset()
        began = time.perf_counter()
        llm.eval(work["prompt"])
        first = time.perf_counter()
        for token in work["decode"]:
            llm.eval([token])
        print(json.dumps([first - began, time.perf_counter() - first]), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
