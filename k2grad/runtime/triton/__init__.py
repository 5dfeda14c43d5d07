"""Declaring and launching Triton kernels."""
