-- Removes the candidates whose two sides are in the wrong order for a monotonic attribute. `sign` is
-- 0 for other attributes. Each side's value is a fraction, cross-multiplied since a side may be empty.
-- One row: an allowed row of prefix_candidates.sql. A test for missing values has no order.
SELECT *
FROM $candidates AS candidates
WHERE variant = $missing_alone
  OR $sign * ($right_total * $left_weight - $left_total * $right_weight) >= 0
