"""Network definitions and model files."""
