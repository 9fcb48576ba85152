"""Olympus VSI and its ETS tile files."""
