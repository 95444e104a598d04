"""The public estimators: thin, and in the manner of scikit-learn's."""
