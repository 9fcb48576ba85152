"""A project: a cohort table with its annotations, label overrides, dataset, models and results."""
