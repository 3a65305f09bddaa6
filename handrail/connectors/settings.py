"""The `[connectors.NAME]` tables of `handrail.toml`."""

from handrail.settings import Section


class ConnectorSettings(Section):
    pass
