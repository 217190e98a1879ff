"""Paths, downloads, compression, archives and line reading."""
