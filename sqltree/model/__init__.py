"""A fitted model as plain frozen data, and its file schema."""
