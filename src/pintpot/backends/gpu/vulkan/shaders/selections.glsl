// Sampling's tables, as in `executor/tables.py`. The grid's second axis is the outputs.

const uint SELECTION = 16, WANTED = 0, TOP_K = 1, LIMIT = 2, BIASED = 3, BIASES = 4, RECENT = 5,
           WINDOW = 6;
const uint REPEAT = 8, INVERSE_REPEAT = 9, FREQUENCY = 10, PRESENCE = 11;
const uint TOP_P = 12, LOG_MIN_P = 13, TEMPERATURE = 14, UNIFORM = 15;
const uint FIRST_CANDIDATE = 4, MINUS_INFINITY = 0xFF800000u;
CONSTANT(20) uint CANDIDATES = 64;
CONSTANT(21) uint MAX_LISTED = 1;
const uint RESULT = FIRST_CANDIDATE + 2 * CANDIDATES;

#define OUTPUT gl_WorkGroupID.y
uint setting(uint column) { return Words(selections).at[OUTPUT * SELECTION + column]; }
float rule(uint column) { return uintBitsToFloat(setting(column)); }
