"""Stored patches, their labels and patient splits."""
