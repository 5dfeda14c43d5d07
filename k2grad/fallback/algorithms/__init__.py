"""What builds a graph, or makes one from others."""
