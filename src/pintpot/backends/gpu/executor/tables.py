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

# Sampling reads one record for each output, and after them the lists that they point into.
SELECTION = 16
# Integers. BIASED and RECENT are offsets: of BIASES ids and then their biases, and of WINDOW ids.
# WANTED is how many candidates to find. In an output that only pads the step, every field is 0.
WANTED, TOP_K, LIMIT, BIASED, BIASES, RECENT, WINDOW = range(7)
# Floats. TOP_P is infinite if it is off.
REPEAT, INVERSE_REPEAT, FREQUENCY, PRESENCE, TOP_P, LOG_MIN_P, TEMPERATURE, UNIFORM = range(8, 16)

FIRST_CANDIDATE = 4
"""An output's results start with its guess. Its candidates' ids start here, then their logits."""

DRAFT_BLOCK = 8192
"""An MTP pass sums up this many logits in three numbers: see `send_likeliest`."""
