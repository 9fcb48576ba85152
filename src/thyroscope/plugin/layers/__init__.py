"""napari layers for slides, overlays and annotations, and their coordinate transform."""
