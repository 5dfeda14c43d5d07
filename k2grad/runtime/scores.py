"""The rules for infinities, NaN and large sums, which every set of fused kernels keeps.

-inf absorbs everything. NaN and +inf enter as a poison that only -inf absorbs, so that a total
is poisoned exactly when such an entry lies on a complete path.
"""

POISON = 1e200
# No real score is this high, so a total above it is poisoned.
EXTREME = 1e180
# A score below this is a mask, and counts as -inf.
LOWEST = -1e12

# A posterior depends on the differences between the paths' sums, which float64 rounds away as the
# sums grow. A row is *large* if they can pass this. Its sums then keep their rounding errors.
LARGE = 2.0**24
# Scores under this size round no sum enough to matter. `offsets.py` takes larger ones out.
LARGE_OFFSET = 2.0**16
# Those errors must stay small themselves. So a frame whose scores are all above RAISED loses the
# lowest of them, and a score that is still above VAST drops some bits, and keeps ten digits.
RAISED = 1e12
VAST, DROPPED_BITS = 2.0**66, 21
