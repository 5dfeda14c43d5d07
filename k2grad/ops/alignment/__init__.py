"""The best CTC path through a transcript that can be said in more than one way.

    score(s, t) = max over arcs r -> s of score(r, t - 1) + log_prob[t, token of s]

That is Viterbi's recursion (Forney, 1973, "The Viterbi Algorithm"). `runtime/viterbi.py` drives it,
as it does `forced_align`'s sweep of a plain chain of tokens, which needs no arcs.
"""
