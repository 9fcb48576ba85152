"""Reusable Qt widgets, and the context that views and pages receive."""
