import socket
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def theirs():
    """It stands for every service that a project's settings name, and nothing may come to it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture(scope="session")
def make_project(tmp_path_factory, theirs):
    """A project with one of the apps beside this file, and a folder for its temporary files."""
    url = f"http://127.0.0.1:{theirs.getsockname()[1]}"

    def make(app, settings):
        folder, module = tmp_path_factory.mktemp("drill"), app.partition(":")[0]
        (folder / "tmp").mkdir()
        template = Path(__file__).with_name(f"{module}.py.template")
        (folder / f"{module}.py").write_text(template.read_text())
        models = "".join(
            f'[models.{name}]\nbase_url = "{url}/v1"\nmodel = "m"\n' for name in ("small", "large")
        )
        (folder / "handrail.toml").write_text(f'app = "{app}"\n{models}{settings.format(url=url)}')
        return folder

    return make
