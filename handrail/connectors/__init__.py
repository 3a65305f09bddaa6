"""MCP servers as sources of tools, each granted by a review."""
