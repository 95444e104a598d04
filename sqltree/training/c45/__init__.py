"""C4.5, which reads the rows again after growth: for thresholds, and for subtree raising."""
