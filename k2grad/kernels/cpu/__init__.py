"""Numba kernels. None checks its bounds: callers validate first."""
