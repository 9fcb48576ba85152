"""One reader per slide format. `registry` selects the reader for a path, and explains how to add a format."""
