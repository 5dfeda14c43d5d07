"""Beam searches for lattices: of a graph over frames, and of a transducer.

    best[t + 1, j] = max over the arcs i -> j of best[t, i] + score[arc] + log p[t, label[arc]]

States too far below a frame's best are dropped, and then arcs too far from the best path. See Povey
et al., 2012, "Generating exact lattices in the WFST framework", and for the transducer Kang et al.,
2023, "Fast and parallel decoding for transducer".
"""
