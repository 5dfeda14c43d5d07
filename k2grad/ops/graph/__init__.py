"""Totals of any graphs over frames, with no lattice."""
