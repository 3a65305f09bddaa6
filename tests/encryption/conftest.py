import pytest

from handrail.encryption.keyring import new_key


@pytest.fixture
def keys(monkeypatch):
    """The ids of the keys in the variables OLD and NEW."""
    ids = {}
    for name in ("OLD", "NEW"):
        key, ids[name] = new_key()
        monkeypatch.setenv(name, key)
    return ids
