"""Grows trees in the database. Start with `grower.py`, the level loop, and `fit.py`."""
