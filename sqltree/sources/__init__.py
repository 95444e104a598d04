"""Where rows come from: databases, files and in-memory tables."""
