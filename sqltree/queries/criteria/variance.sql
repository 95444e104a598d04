-- A split's decrease in the sum of squared errors, from the difference of the two sides' means.
($left_sum / left_rows - $right_sum / right_rows) * ($left_sum / left_rows - $right_sum / right_rows)
  * left_rows * right_rows / (left_rows + right_rows)
