"""Tissue detection and tiling of a slide into patches and bags."""
