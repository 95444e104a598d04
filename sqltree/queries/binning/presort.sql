-- SLIQ's presort: assigns order-preserving codes to the values or grid cells of each attribute.
-- One row: an item with its rank and its code, which is the rank or an equal-frequency bin.
WITH sorted_items AS (
  SELECT
    items.*,
    row_number() OVER (PARTITION BY attribute ORDER BY item) - 1 AS item_rank,
    sum(weight) OVER (PARTITION BY attribute ORDER BY item ROWS UNBOUNDED PRECEDING)
      AS cumulative_weight
  FROM $items AS items
),
totals AS (
  SELECT attribute, count(*) AS item_count, sum(weight) AS weight
  FROM $items AS items
  GROUP BY attribute
)
SELECT
  sorted_items.*,
  CAST(
    CASE
      WHEN item_count <= $max_bins THEN item_rank
      -- Binning an item by its midpoint gives a very frequent value a bin of its own.
      ELSE least(
        floor((cumulative_weight - sorted_items.weight / 2) / totals.weight * $max_bins),
        $max_bins - 1
      )
    END AS INT
  ) AS code
FROM sorted_items
JOIN totals ON totals.attribute = sorted_items.attribute
