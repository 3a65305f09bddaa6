"""Agents as MCP tools, and their runs as Tasks.

The SDK takes a second to import, so `endpoint` and `caller` do without it.
"""
