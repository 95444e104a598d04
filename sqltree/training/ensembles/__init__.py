"""Random forests and gradient boosting, on the grower and the dataset of a single tree."""
