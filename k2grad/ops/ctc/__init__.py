"""CTC totals and alignments."""
