"""The columns of the int32 tables from which kernels read everything that changes between steps."""

RECORD = 8
"""Numbers in one record of either table."""

OUTPUTS = 4
"""The first record has the step's count of rows, and here its count of outputs."""

# One record for each span: the short ones, then the long ones.
FIRST_ROW, COUNT, START, SLOT, JOURNALLED, CURSOR, FIRST_CHUNK = range(7)

# One record for each row. Its three positions come first.
CELL = 3  # page * PAGE_TOKENS + offset, or -1 in a row that only pads the step
SNAPSHOT = 4  # the slot that gets the recurrent state after this row, or -1

CHUNK = 64
"""Tokens that DeltaNet prefill takes at once."""
