"""The HTTP API and the console: one stateless application."""
