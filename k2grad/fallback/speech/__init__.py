"""Decoding, n-best lists and losses."""
