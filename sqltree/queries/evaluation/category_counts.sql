-- Lists the most frequent values of one categorical feature.
-- An output row is one value, as text.
SELECT $category_text AS category_text
FROM (SELECT $value AS category FROM $rows) AS categories
WHERE category IS NOT NULL
GROUP BY category
ORDER BY count(*) DESC, category
LIMIT $max_rows
