-- A split's decrease in weighted Gini impurity: n G(all) - n_left G(left) - n_right G(right).
-- It is computed from the difference of the class proportions, which avoids cancellation.
sum_k(
  ($left_k * right_weight - $right_k * left_weight) * ($left_k * right_weight - $right_k * left_weight)
) / (left_weight * right_weight * (left_weight + right_weight))
