-- Counts rows by bin, for drift. `$codes` has a row per source row and bundle of variables, in
-- which `item` packs the bins of the bundle's variables into one integer.
-- An output row is one group, bundle and combination of bins.
WITH cells AS (
  SELECT group_value, attribute, item,
    count(*) AS row_count,
    sum($weight) AS weight,
    count(*) - count(CASE WHEN $weight BETWEEN 0 AND 1e100 THEN 1 END) AS invalid_weight_count
  FROM $codes
  GROUP BY group_value, attribute, item
)
SELECT $group_text AS group_text, attribute, item, row_count, weight, invalid_weight_count
FROM cells
ORDER BY group_value NULLS LAST, attribute, item
LIMIT $max_rows
