-- Finds an attribute's largest value, in the whole table, that does not exceed each midpoint.
-- One row: a midpoint with that value.
SELECT value, largest_value
FROM (
  SELECT
    value,
    is_midpoint,
    max(CASE WHEN is_midpoint = 0 THEN value END)
      OVER (ORDER BY value, is_midpoint ROWS UNBOUNDED PRECEDING) AS largest_value
  FROM (
    SELECT DISTINCT CAST($value AS DOUBLE) AS value, 0 AS is_midpoint
    FROM $rows
    WHERE $value IS NOT NULL
    UNION ALL
    SELECT value, 1 FROM $midpoints AS midpoints
  ) AS merged_values
) AS running_maxima
WHERE is_midpoint = 1
