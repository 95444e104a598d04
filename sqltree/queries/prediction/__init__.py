"""The SQL that applies a fitted model to rows, for both predictions and exports."""
