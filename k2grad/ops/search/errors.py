"""Apart from the search, which loads Numba."""


class StaleGraphs(RuntimeError):
    """A search met an edit that was made after its graphs were checked."""
