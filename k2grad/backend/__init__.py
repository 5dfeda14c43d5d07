"""What the gradient layer needs from an FSA library, and which library an object belongs to."""
