"""The kinds of column: those that must behave alike in SQLite and PostgreSQL, and those that hold
content. With a keyring the second kind is encrypted, so a query may not compare or order by one."""

import base64
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa

from handrail.encryption.keyring import Keyring, Undecryptable, id_in

_PURPOSE = b"store"
_TEXT_MARK = "\ufdd0"  # Unicode keeps it for programs' own use.
_BYTES_MARK = b"\xff"  # No zlib stream begins with it.

_Processor = Callable[[Any], Any]


def give_keyring(dialect: sa.Dialect, keyring: Keyring) -> None:
    """A column's type is told only of the dialect, and each engine has its own."""
    vars(dialect)["keyring"] = keyring


def keyring_of(dialect: sa.Dialect) -> Keyring:
    return vars(dialect).get("keyring") or Keyring()


class _PostgresText(sa.TypeDecorator[str]):
    """Ordered by its bytes, and without the one character that PostgreSQL refuses."""

    impl = sa.Text(collation="C")
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return value and without_nul(value)


def without_nul(text: str) -> str:
    return text.replace("\x00", "\ufffd")


TEXT = sa.Text().with_variant(_PostgresText(), "postgresql")


class Sealed(sa.TypeDecorator[Any]):
    """Content. A mark tells what is encrypted from what was stored with encryption off."""

    def bind_processor(self, dialect: sa.Dialect) -> _Processor | None:
        if not (keyring := keyring_of(dialect)):
            return self._storing_plain(dialect)
        return lambda value: value and self._seal(keyring, value)

    def key_id(self, stored: Any) -> str | None:
        """The key that a value is under, given the value as the database has it."""
        raise NotImplementedError

    def _storing_plain(self, dialect: sa.Dialect) -> _Processor | None:
        return None

    def _seal(self, keyring: Keyring, value: Any) -> Any:
        raise NotImplementedError


class _SealedBytes(Sealed):
    """For what zlib has compressed."""

    impl = sa.LargeBinary
    cache_ok = True

    def key_id(self, stored: bytes) -> str | None:
        return id_in(stored[1:16]) if stored[:1] == _BYTES_MARK else None

    def _seal(self, keyring: Keyring, value: bytes) -> bytes:
        return _BYTES_MARK + keyring.seal(value, _PURPOSE)

    def result_processor(self, dialect: sa.Dialect, coltype: Any) -> _Processor:
        keyring = keyring_of(dialect)
        return lambda stored: (
            keyring.open(stored[1:], _PURPOSE) if stored and stored[:1] == _BYTES_MARK else stored
        )


class _SealedData(Sealed):
    """For JSON and hex, which hold no NUL and cannot begin with the mark."""

    impl = sa.Text
    cache_ok = True

    def load_dialect_impl(self, dialect: sa.Dialect) -> sa.types.TypeEngine[str]:
        return sa.Text(collation="C" if dialect.name == "postgresql" else None)

    def key_id(self, stored: str) -> str | None:
        is_sealed = stored[:1] == _TEXT_MARK != stored[1:2]
        return id_in(_from_base64(stored[1:9])) if is_sealed else None

    def _seal(self, keyring: Keyring, value: str) -> str:
        return _TEXT_MARK + base64.b64encode(keyring.seal(value.encode(), _PURPOSE)).decode()

    def result_processor(self, dialect: sa.Dialect, coltype: Any) -> _Processor:
        keyring = keyring_of(dialect)

        def opened(stored: str | None) -> str | None:
            if not stored or stored[0] != _TEXT_MARK:
                return stored
            if stored[1:2] == _TEXT_MARK:
                return stored[1:]
            return keyring.open(_from_base64(stored[1:]), _PURPOSE).decode()

        return opened


class _SealedText(_SealedData):
    """For text from anyone. Should it begin with the mark, that is doubled."""

    cache_ok = True

    def _storing_plain(self, dialect: sa.Dialect) -> _Processor:
        if dialect.name == "postgresql":
            return lambda text: text and without_nul(_escaped(text))
        return _escaped


def _escaped(text: str) -> str:
    return _TEXT_MARK + text if text and text[0] == _TEXT_MARK else text


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError:
        raise Undecryptable("Some encrypted content in the store was damaged or altered.") from None


SEALED_BYTES, SEALED_DATA, SEALED_TEXT = _SealedBytes(), _SealedData(), _SealedText()
