"""The panel's pages, and the parts that belong to a single page."""
