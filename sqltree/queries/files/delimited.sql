-- Reads a delimited file as text. Detection is off, because it silently drops rows or rounds
-- numbers in some files. Strict mode checks the given dialect against every row.
-- One row: a row of the file that is not blank.
SELECT *
FROM read_csv(
  $path,
  auto_detect = FALSE, hive_partitioning = FALSE, strict_mode = TRUE,
  columns = $columns, header = $header, delim = $delimiter, quote = '"', escape = '"',
  compression = $compression, max_line_size = $line_bytes, buffer_size = 2 * $line_bytes
)
WHERE $is_not_blank
