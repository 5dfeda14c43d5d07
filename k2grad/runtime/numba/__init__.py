"""Compiling and running Numba kernels. None checks its bounds: callers validate first."""
