-- Finds where each threshold would misclassify the fewest rows, if the rest of the tree stayed.
-- `paths` has a row for each leaf and each threshold above it, with the `side` that leads to the
-- leaf and the bins from `low` to `high` that are near the threshold.
-- One row: a best move. The rows from the threshold up to bin `code` on `side` change sides.
WITH alternatives AS (
  SELECT node, side, code, class, $weight AS weight, label, $other_label AS other_label
  FROM $path_rows AS path_rows
  WHERE code BETWEEN low AND high
),
cells AS (
  SELECT
    node,
    side,
    code,
    sum(weight) AS moved_weight,
    sum(weight * (CAST(class = other_label AS INT) - CAST(class = label AS INT))) AS saved_errors
  FROM alternatives
  GROUP BY node, side, code
),
moves AS (
  SELECT
    node,
    side,
    code,
    sum(saved_errors) OVER (
      PARTITION BY node, side ORDER BY code * (2 * side - 1) ROWS UNBOUNDED PRECEDING
    ) AS saved_errors,
    sum(moved_weight) OVER (
      PARTITION BY node, side ORDER BY code * (2 * side - 1) ROWS UNBOUNDED PRECEDING
    ) AS moved_weight
  FROM cells
),
ranked_moves AS (
  SELECT node, side, code, rank() OVER (PARTITION BY node ORDER BY saved_errors DESC) AS move_rank
  FROM moves
  -- Moving many rows to save few errors would blur a boundary between two rates.
  WHERE saved_errors * 25 > moved_weight
)
SELECT node, side, code FROM ranked_moves WHERE move_rank = 1
