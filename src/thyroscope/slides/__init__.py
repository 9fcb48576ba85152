"""Slide readers behind one protocol, and annotation files."""
