"""Deterministic orchestration: the one workflow type that runs every agent."""
