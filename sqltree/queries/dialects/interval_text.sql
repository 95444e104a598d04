-- An interval of `$length` microseconds as text, such as "1 year 2 months 3 days 04:05:06.5".
-- Engines compare intervals as if a month had 30 days, so equal intervals get the same text.
CASE WHEN $length = 0 THEN '00:00:00' WHEN $length IS NOT NULL THEN concat_ws(
  ' ',
  $calendar_parts,
  CASE WHEN $length % 86400000000 <> 0 THEN
    CASE WHEN $length < 0 THEN '-' ELSE '' END
    || lpad(CAST(abs($length) // 3600000000 % 24 AS TEXT), 2, '0')
    || ':' || lpad(CAST(abs($length) // 60000000 % 60 AS TEXT), 2, '0')
    || ':' || lpad(CAST(abs($length) // 1000000 % 60 AS TEXT), 2, '0')
    || rtrim(rtrim('.' || lpad(CAST(abs($length) % 1000000 AS TEXT), 6, '0'), '0'), '.')
  END
) END
