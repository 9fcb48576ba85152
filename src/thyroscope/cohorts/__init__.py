"""Cohort tables: slides, patients and specimens."""
