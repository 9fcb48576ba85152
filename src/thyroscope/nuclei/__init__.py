"""Nuclei, cell groups and adequacy: outlines, morphometry and tables. The network is in `models/detector.py`."""
