-- Keeps an indicator from being split into missing and non-missing values, which was not requested.
-- One row: an allowed row of prefix_candidates.sql.
SELECT *
FROM $candidates AS candidates
WHERE variant <> $missing_alone OR attribute NOT IN ($indicators)
