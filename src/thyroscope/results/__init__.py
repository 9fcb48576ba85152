"""Per-slide predictions: their tables, decision rules, heatmaps and storage, and the worklist."""
