-- Copies the rows of some leaves to the root of a subtree that is evaluated for raising.
-- One row: a row of advance_rows.sql, or such a copy.
WITH advanced_rows AS (
  SELECT * FROM $advanced_rows AS moved_rows
),
copied_rows AS (
  SELECT destination AS leaf, $columns
  FROM (SELECT * FROM $inactive_rows UNION ALL SELECT * FROM advanced_rows) AS lists
  JOIN $reactivations AS reactivations ON reactivations.partition_id = lists.leaf
)
SELECT * FROM advanced_rows
UNION ALL
SELECT * FROM $merged_rows AS merged_rows
