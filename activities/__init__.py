"""All of a run's I/O: models, tools and the store."""
