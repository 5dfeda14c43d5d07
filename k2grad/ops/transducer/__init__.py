"""Transducer losses (Graves, 2012, "Sequence Transduction with Recurrent Neural Networks").

    alpha[t, s] = alpha[t - 1, s] * blank[t - 1, s] + alpha[t, s - 1] * emit[t, s - 1]

The pruned loss is from Kuang et al., 2022, "Pruned RNN-T for fast, memory-efficient ASR training".
"""
