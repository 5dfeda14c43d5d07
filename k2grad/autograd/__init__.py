"""The gradient layer: one implementation for real k2 and for the fallback."""
