"""The beam search for words, over a tree of their spellings and an n-gram model.

    score(s, t) = max over arcs r -> s of score(r, t - 1) + log_prob[t, token] + lm(arc)

A state is a node of the tree with a history of words, and each frame keeps the states within a beam
of its best. See Ney and Ortmanns, "Dynamic Programming Search for Continuous Speech Recognition".
"""
