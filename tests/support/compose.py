"""Runs docker-compose.yml's services as plain processes. Only addresses and paths change."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from support.command import environment, started

ROOT = Path(__file__).parents[2]
_PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])


def installed(name, path=_PATH):
    found = shutil.which(name, path=path)
    assert found, f"{name} is not on PATH. .ci/run shows how to install it."
    return found


def free_ports(count):
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def checkout_in(folder):
    shutil.copy(ROOT / "docker-compose.yml", folder)
    shutil.copytree(ROOT / "deploy", folder / "deploy", ignore=shutil.ignore_patterns(".*"))
    return folder


def compose_config(folder):
    command = [installed("docker-compose"), "--profile", "*", "config", "--format", "json"]
    # No variable of the developer's may stand in for a secret.
    return subprocess.run(command, cwd=folder, env={"PATH": _PATH}, capture_output=True, text=True)


class Compose:
    """`ports` maps each "host:port" of the deployment's network to a port on loopback."""

    def __init__(self, folder, held):
        self.folder, self._held = checkout_in(folder), held
        subprocess.run([folder / "deploy/make-secrets.sh"], check=True, capture_output=True)
        config = compose_config(folder)
        assert config.returncode == 0, config.stderr
        self.services = json.loads(config.stdout)["services"]
        self.project = Path(self.services["migrate"]["build"]["additional_contexts"]["project"])
        self.ports = {}
        self.path = _PATH

    def localise(self, text):
        def local(match):
            return f"127.0.0.1:{self.ports[match[0]]}" if match[0] in self.ports else match[0]

        return re.sub(r"[\w.-]+:\d+", local, text)

    def mounted(self, name, target):
        """The file or folder of the checkout that a service sees at or below `target`."""
        for volume in self.services[name].get("volumes", ()):
            if volume["type"] == "bind" and Path(target).is_relative_to(volume["target"]):
                return Path(volume["source"], Path(target).relative_to(volume["target"]))
        return {"/srv/health.py": self.folder / "deploy/health.py"}.get(target)

    def start(self, name, words=None):
        """The service's own command or, as `docker compose exec` would, another."""
        service = self.services[name]
        words = words or [*(service["entrypoint"] or ()), *service["command"]]
        program, *arguments = (self._local_word(name, word) for word in words)
        env = {key: self.localise(value) for key, value in service.get("environment", {}).items()}
        env["PATH"] = self.path
        command = started(
            self.project, *arguments, env=env, executable=installed(program, self.path)
        )
        return self._held.enter_context(command)

    def check_health(self, name):
        kind, *words = self.services[name]["healthcheck"]["test"]
        assert kind == "CMD"
        return self.start(name, words)

    def _local_word(self, name, word):
        if word.startswith("/"):
            return str(self.mounted(name, word) or word)
        if word == "0.0.0.0":
            return "127.0.0.1"
        if own := self.ports.get(f"{name}:{word}"):
            return str(own)
        return self.localise(word.replace("127.0.0.1:", f"{name}:"))


def run(*command, **variables):
    done = subprocess.run(command, capture_output=True, text=True, env=environment(**variables))
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
