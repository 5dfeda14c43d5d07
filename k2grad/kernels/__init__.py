"""Compiled kernels on flat arrays. They know nothing of autograd or Fsa objects."""
