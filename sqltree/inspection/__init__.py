"""Describe a table before a fit, and a fitted model's rules, reasons and report."""
