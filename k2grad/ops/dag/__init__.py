"""Scores and best paths of acyclic graphs."""
