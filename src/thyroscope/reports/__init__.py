"""HTML reports, figures and text tables."""
