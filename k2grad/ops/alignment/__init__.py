"""The best CTC path through a transcript that can be said in more than one way."""
