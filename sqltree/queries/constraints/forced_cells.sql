-- Restricts a forced leaf to its forced attribute, and hides the indicators from every other leaf.
-- One row: a histogram cell that the split search may use.
SELECT cells.*
FROM $histograms AS cells
JOIN $forced AS forced ON forced.leaf = cells.leaf
WHERE attribute = forced_attribute OR (forced_attribute IS NULL AND attribute NOT IN ($indicators))
