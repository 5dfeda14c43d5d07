"""Totals of any graphs over frames, with no lattice: the forward-backward algorithm, as in LF-MMI.

    alpha[t + 1, j] = sum over the arcs i -> j of alpha[t, i] * weight[arc] * p[t, label[arc]]

See Povey et al., 2016, "Purely sequence-trained neural networks for ASR based on lattice-free MMI".
"""
