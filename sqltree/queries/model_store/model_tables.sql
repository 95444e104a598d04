-- Creates the model store. A row of sqltree_models is a model, and `document` is its model file.
CREATE TABLE IF NOT EXISTS sqltree_models (
  model TEXT PRIMARY KEY, saved_at TIMESTAMPTZ, document TEXT
);
-- A row is a node, for analysts to query. Loading a model never reads it.
CREATE TABLE IF NOT EXISTS sqltree_nodes (
  model TEXT, node INTEGER, parent INTEGER, depth INTEGER, is_leaf BOOLEAN,
  condition TEXT, feature TEXT, row_count DOUBLE, prediction TEXT,
  counts MAP(TEXT, DOUBLE), probabilities MAP(TEXT, DOUBLE)
);
-- The index of the node's tree. A store written before models held several trees lacks it.
ALTER TABLE sqltree_nodes ADD COLUMN IF NOT EXISTS tree INTEGER DEFAULT 0
