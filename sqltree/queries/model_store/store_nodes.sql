-- Stores one model's nodes, which arrive as a JSON list. A row is a node.
INSERT INTO sqltree_nodes
SELECT $model, n.node, n.parent, n.depth, n.feature IS NULL, n.condition, n.feature, n.rows,
  n.prediction, map(n.classes, n.counts), map(n.classes, n.probabilities), n.tree
FROM (
  SELECT unnest(from_json($nodes, '[{
    "tree": "INTEGER", "node": "INTEGER", "parent": "INTEGER", "depth": "INTEGER", "condition": "TEXT",
    "feature": "TEXT", "rows": "DOUBLE", "prediction": "TEXT",
    "classes": ["TEXT"], "counts": ["DOUBLE"], "probabilities": ["DOUBLE"]
  }]')) AS n
) AS nodes
