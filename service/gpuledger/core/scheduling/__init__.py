"""Whose turn it is, and how much each may have: the parts of the state that say so."""
