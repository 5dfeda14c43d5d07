"""Graphs and symbol tables, and their forms as text and as drawings."""
