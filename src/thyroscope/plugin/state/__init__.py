"""The state that the widgets share. Nothing in this package imports Qt."""
