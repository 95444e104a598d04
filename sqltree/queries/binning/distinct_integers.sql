-- Tests whether a column could be a row identifier, from its values up to an upper bound.
-- The one row: the number of rows within the bound, and their number of distinct integers.
SELECT count(*), count(DISTINCT CASE WHEN $number = floor($number) THEN $value END)
FROM $rows
WHERE $number <= $upper_bound
