"""The Numba kernels that only the fallback needs."""
