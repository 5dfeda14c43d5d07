"""Transducer losses: the recursion over frames and symbols, and the log-probabilities it reads."""
