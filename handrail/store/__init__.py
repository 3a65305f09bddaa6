"""The SQL store. Each module is a set of functions on a connection, for one kind of record;
`Store` runs them in transactions."""

from handrail.store.database import Store

__all__ = ["Store"]
