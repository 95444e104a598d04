-- Lists the distinct values of some attributes.
-- One row: a value of an attribute, with the total weight of the rows that have it.
SELECT attribute, item, CAST(sum(weight) AS DOUBLE) AS weight
FROM $aggregates
WHERE item IS NOT NULL
GROUP BY attribute, item
