"""The fused sweeps in plain torch operations, for any device."""
