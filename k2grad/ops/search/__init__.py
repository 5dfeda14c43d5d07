"""The search for the lattice of a graph over frames."""
