"""Gathers and scatters through an index, in which -1 means "no source"."""
