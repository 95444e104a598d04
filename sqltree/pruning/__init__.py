"""Pruning of grown trees. This package reads node statistics and never the database."""
