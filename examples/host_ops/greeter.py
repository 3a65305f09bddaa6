"""A small service to operate: `python greeter.py restart|stop|status`."""

import fcntl
import os
import signal
import subprocess
import sys
import tomllib
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import TCPServer

HERE = Path(__file__).resolve().parent
CONFIG = HERE / "etc" / "greeter.toml"
LOG = HERE / "var" / "greeter.log"
PID = HERE / "var" / "greeter.pid"
PORT = int(os.environ.get("GREETER_PORT", "8765"))
BAD_CONFIG = 78


def settings() -> tuple[str, bool]:
    try:
        config = tomllib.loads(CONFIG.read_text(encoding="utf-8-sig"))
        return config["greeting"], config["maintenance"]
    except (OSError, ValueError, KeyError) as error:
        print(f"{CONFIG.name} cannot be used: {error!r}")
        sys.exit(BAD_CONFIG)


def serve() -> None:
    greeting, maintenance = settings()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            if maintenance:
                self.log_message("refusing: maintenance is on in %s", CONFIG.name)
            self.send_response(503 if maintenance else 200)
            self.send_header("Content-Type", "text/plain; charset=utf-8")
            self.end_headers()
            self.wfile.write(b"Back soon" if maintenance else greeting.encode())

    TCPServer.allow_reuse_address = True
    with PID.open("a") as file, TCPServer(("127.0.0.1", PORT), Handler) as server:
        fcntl.flock(file, fcntl.LOCK_EX)
        PID.write_text(str(os.getpid()))
        print("ready", flush=True)
        server.serve_forever()


def running() -> int | None:
    """The service holds a lock on its pid file, so a stale pid is never signalled."""
    with PID.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return int(PID.read_text())
    return None


def status() -> None:
    print(f"running as process {pid}" if (pid := running()) else "stopped")


def stop() -> None:
    if pid := running():
        os.kill(pid, signal.SIGTERM)
        with PID.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH)  # Returns once it has gone.


def restart() -> None:
    settings()
    stop()
    with LOG.open("a") as log:
        # A session of its own, because a command tool ends its process group as it exits.
        service = subprocess.Popen(
            [sys.executable, __file__, "serve"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        )
    if not service.stdout or service.stdout.readline() != b"ready\n":
        sys.exit(f"It did not start. See {LOG}.")
    status()


if __name__ == "__main__":
    PID.parent.mkdir(exist_ok=True)
    verbs = {verb.__name__: verb for verb in (restart, serve, status, stop)}
    verbs.get(sys.argv[-1], lambda: sys.exit(__doc__))()
