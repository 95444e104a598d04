-- Finds bin edges for one ordered feature in `sample_rows`, a CTE of the enclosing statement.
-- An output row is the largest value of one quantile bin. A value falls in the bin of its middle
-- rank, so a frequent value gets a bin of its own.
SELECT $feature AS feature, bin, $edge_text AS edge_text, sum(row_count) AS row_count
FROM (
  SELECT feature_value, row_count,
    floor($bin_count * (sum(row_count) OVER (ORDER BY feature_value) - row_count * $half)
      / sum(row_count) OVER ()) AS bin
  FROM (
    SELECT $value AS feature_value, count(*) AS row_count
    FROM sample_rows
    WHERE $value IS NOT NULL
    GROUP BY $value
  ) AS value_counts
) AS ranked_values
GROUP BY bin
