"""Text, pictures and charts of a model. This package never accesses a database."""
