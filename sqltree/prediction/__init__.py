"""Applies a fitted model to a source, in the source's own database."""
