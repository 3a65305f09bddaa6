"""Every job verb, under /v1."""
