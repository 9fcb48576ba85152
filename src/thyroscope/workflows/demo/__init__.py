"""Synthetic slides, and an end-to-end run on them."""
