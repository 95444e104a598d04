-- The gain of a regression split, or NULL if it has a small branch and a gain that noise could give.
-- A branch is small below 20 rows and a fifth of its node. The gain must then exceed 25 variances,
-- which is a z-score of 5, or a quarter of the node's squared error.
CASE
  WHEN least(left_rows, right_rows) + $tolerance >= least(20, (left_rows + right_rows) / 5)
    OR $gain > leaf_variance * least(25, (left_rows + right_rows) / 4)
  THEN $gain
END
