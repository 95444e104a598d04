-- Builds one attribute list in the layout of the SLIQ paper, for `keep_lists`.
-- One row: a training row's value and code, with its position in the sorted list.
SELECT
  $name AS attribute,
  row_number() OVER (ORDER BY $value, row_id) AS place,
  $text AS value,
  CAST($code AS INT) AS code,
  row_id
FROM $rows AS training
