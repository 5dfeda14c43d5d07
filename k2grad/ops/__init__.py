"""Operations on tensors, a folder each. They know nothing of Fsa objects."""
