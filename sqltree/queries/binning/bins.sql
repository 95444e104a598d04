-- Summarizes the bins that presort.sql assigned.
-- One row: a bin, its bounds, and the weight of its heaviest item that holds several values.
SELECT
  attribute,
  code,
  min($item) AS first_item,
  CAST(min($low) AS DOUBLE) AS low,
  CAST(max($high) AS DOUBLE) AS high,
  max(CASE WHEN $low < $high THEN weight ELSE 0 END) AS mixed_weight
FROM $sorted_items
GROUP BY attribute, code
ORDER BY attribute, code
