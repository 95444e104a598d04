-- Moves rows to their new leaves in place. A row's outcome at its leaf's split selects its branch.
-- A row with no branch keeps its leaf id: it is in the largest child, or in a finished leaf.
UPDATE $lists AS lists
SET leaf = branches.child
FROM $splits AS splits, $branches AS branches
WHERE splits.leaf = lists.leaf AND branches.outcome = splits.first_outcome + $outcome
