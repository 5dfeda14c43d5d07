"""A differential test: chains of k2's calls on plain k2, patched k2 and the fallback."""
