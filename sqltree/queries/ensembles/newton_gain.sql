-- Twice a split's decrease in the regularized loss, by a second-order approximation.
$left_residual * $left_residual / ($left_hessian + $l2)
  + $right_residual * $right_residual / ($right_hessian + $l2)
  - ($left_residual + $right_residual) * ($left_residual + $right_residual)
    / ($left_hessian + $right_hessian + $l2)
