"""The beam search for words, over a tree of their spellings and an n-gram model."""
