"""The gateway as one ASGI application. It keeps no state, so any replica answers any request."""

from importlib import import_module
from importlib.util import find_spec

from fastapi import FastAPI

from handrail.client import Client
from handrail.gateway.access import Gateway


def create_app(client: Client) -> FastAPI:
    app = FastAPI(title="Handrail", docs_url=None, redoc_url=None)
    app.state.gateway = gateway = Gateway(client)
    if find_spec("handrail.gateway.console"):
        import_module("handrail.gateway.console").install(app, gateway)
    return app
