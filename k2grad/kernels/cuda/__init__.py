"""The fused sweeps in Triton."""
