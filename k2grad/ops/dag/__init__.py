"""Scores and best paths of acyclic graphs, in the log or the tropical semiring.

    forward[j] = semiring sum over the arcs i -> j of forward[i] + score[arc]

See Mohri, 2002, "Semiring frameworks and algorithms for shortest-distance problems".
"""
