"""The largest inputs sqltree accepts. Past one it raises `LimitError`."""

MAX_FEATURES = 5_000
MAX_CLASSES = 1_000
MAX_CATEGORIES = 1_000_000
MAX_BINS = 65_536
# Each level costs a dozen statements, so a tree that peels off a row at a time must be stopped.
MAX_DEPTH = 200
# DuckDB takes tens of kilobytes for each leaf of a CASE. Scoring by joins has no such limit.
MAX_EXPRESSED_LEAVES = 200_000
MAX_MODEL_BYTES = 512 * 2**20
# DuckDB reads delimited text in buffers that must hold a whole row.
MAX_LINE_BYTES = 2 * 2**20
