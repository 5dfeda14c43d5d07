"""Routes an unchanged k2 pipeline through k2grad."""
