-- Moves rows to their new leaves by rewriting the lists without the rows of finished leaves.
-- One row: a training row in a leaf. C4.5 sends a fraction of a row down each branch.
SELECT branches.child AS leaf, $columns
FROM $lists AS lists
JOIN $splits AS splits ON splits.leaf = lists.leaf
JOIN $branches AS branches ON branches.outcome = splits.first_outcome + $outcome
