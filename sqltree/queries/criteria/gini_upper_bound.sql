-- An upper bound on gini.sql for the thresholds inside a block of cells with sums s_k. NULL for the
-- first and last block. A class's term is largest when it is separated from the block's others.
sum_k(
  power(greatest(
    abs(($left_k - $s_k) * (right_weight + $s_k) - ($right_k + $s_k) * (left_weight - $s_k)),
    abs($left_k * (right_weight + $weight - $s_k) - $right_k * (left_weight - $weight + $s_k))
  ), 2)
) / nullif(
  greatest(least(left_weight * right_weight, (left_weight - $weight) * (right_weight + $weight)), 0)
    * (left_weight + right_weight),
  0
)
