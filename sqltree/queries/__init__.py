"""Makes SQL and never runs it. The `.sql` files here show how a tree is grown."""
