"""Where a person's browser finds this project's gateway."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from handrail.config import Config


def gateway_url(config: Config) -> str:
    """The public address, else that of a gateway which a command is running, else the usual one."""
    settings = config.gateway
    if settings.public_url:
        return settings.public_url.rstrip("/")
    try:
        return _file(config).read_text()
    except OSError:
        return local_url(settings.host, settings.port)


@contextmanager
def announced(config: Config, url: str) -> Iterator[None]:
    """A gateway's port may not be the configured one, so its address is left for `gateway_url`."""
    _file(config).write_text(url)
    try:
        yield
    finally:
        _file(config).unlink(missing_ok=True)


def local_url(host: str, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _file(config: Config) -> Path:
    return config.state_dir / "gateway.url"
