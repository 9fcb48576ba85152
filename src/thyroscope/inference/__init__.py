"""Prediction on slides and on the patches of a dataset."""
