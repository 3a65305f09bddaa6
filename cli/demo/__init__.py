"""`handrail demo`: a support desk on a real SQLite database."""
