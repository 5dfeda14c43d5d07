"""What all operations share. It knows none of them by name."""
