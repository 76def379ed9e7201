"""How far attention may err. llama.cpp rounds queries and attention weights to float16, and since
each product has two factors, that costs what rounding keys and values to float16 does."""

from dataclasses import replace
from unittest import mock

from pintpot.backends.reference import ReferenceBackend, ops


def with_and_without_f16(model, capacity, run):
    """`run(backend)` on the reference with an f16 cache, and then with one that does not round."""
    capacity = replace(capacity, key_codec="f16", value_codec="f16")
    rounded = run(ReferenceBackend(model, capacity))
    with mock.patch.object(ops, "round_trip", lambda heads, _: heads):
        return rounded, run(ReferenceBackend(model, capacity))
