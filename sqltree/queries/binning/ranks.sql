-- presort.sql for attributes that have a code for every value, and so need no cumulative weights.
-- One row: a value with its rank, which is also its code.
SELECT ranked_items.*, CAST(item_rank AS INT) AS code
FROM (
  SELECT attribute, item, row_number() OVER (PARTITION BY attribute ORDER BY item) - 1 AS item_rank
  FROM $items AS items
) AS ranked_items
