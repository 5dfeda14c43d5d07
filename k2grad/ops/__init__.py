"""Operations on tensors, with their gradients. They know nothing of Fsa objects."""
