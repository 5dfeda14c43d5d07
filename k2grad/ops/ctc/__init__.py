"""CTC totals and alignments (Graves et al., 2006, "Connectionist Temporal Classification").

A target of U tokens has 2U + 1 states: its tokens, and a blank before, between and after them.

    alpha[t, s] = p[t, label[s]] * (alpha[t - 1, s] + alpha[t - 1, s - 1] + alpha[t - 1, s - 2])

The last term counts only between two different tokens. The gradient of the log total for
log p[t, c] is the occupancy of class c: the sum of alpha * beta / total over its states.
"""
