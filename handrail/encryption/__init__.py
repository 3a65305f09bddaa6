"""Encryption at rest. One keyring serves Temporal's payloads and the store's content."""
