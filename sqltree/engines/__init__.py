"""Runs SQL. Knows catalogs and temporary tables, and nothing of trees."""
