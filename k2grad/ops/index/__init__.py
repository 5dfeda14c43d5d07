"""Gathers and scatters through an index, in which -1 means "no source".

Each is the other's backward pass: out[i] = src[index[i]], and out[index[i]] += value[i].
"""
