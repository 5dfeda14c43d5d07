"""Finds out why a package does not import. It needs only the standard library."""
