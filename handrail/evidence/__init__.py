"""What is kept of a run for people who were not there: pages, signed bundles, and their end."""
