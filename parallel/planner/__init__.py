"""Costs, memory and the search for the best layout and schedule."""
