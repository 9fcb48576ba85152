"""TIFF-based formats: SVS, NDPI, SCN, OME-TIFF and plain TIFF."""
