"""Assembles a worker, and the embedded stack around it."""
