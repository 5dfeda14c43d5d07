"""The rules for infinities and NaN, which every set of fused kernels keeps.

-inf absorbs everything. NaN and +inf enter as a poison that only -inf absorbs, so that a total
is poisoned exactly when such an entry lies on a complete path.
"""

POISON = 1e200
# No real score is this high, so a total above it is poisoned.
EXTREME = 1e180
# A score below this is a mask, and counts as -inf. Sums of such scores would pass 2 ** 53, where
# exponents stop being exact.
LOWEST = -1e12
