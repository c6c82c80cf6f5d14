"""Numbers that every back end must agree on."""

# Added to the sum of squares in the L2 norm of q and k.
NORM_EPSILON = 1e-6

# Log gates are raised to this before they are summed. Its exponential is 0 in fp32, so -inf still
# resets the state, and it neither poisons nor swamps the running sum.
GATE_FLOOR = -128.0

# A draft token's value beyond this counts as lost, like NaN, before a sum of them could overflow.
LARGEST_VALUE = 1e30

# Tokens between the states that a prefix cache can ask for: a multiple of every back end's chunk.
CHECKPOINT_SPACING = 64

# Kernels count tokens in 32 bits. Addresses are 64-bit.
MAX_TOKENS = 2**30

# Offsets inside a tile are 32-bit, and a tile has at most 256 rows. A tensor whose rows lie further
# apart is copied, so heads times channels may not exceed this.
MAX_ROW_STRIDE = 2**23 - 1

# Of a tile on a CPU: enough to amortise Python, and few enough to stay in the cache.
CPU_CACHE_ELEMENTS = 1 << 18
