"""Job control for LLM agents, on Temporal."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from handrail.agents import Agent, App, Budget, connector
    from handrail.approvals import Approval
    from handrail.client import Client
    from handrail.context import Context
    from handrail.diff import Diff
    from handrail.errors import HandrailError, NotPerformed
    from handrail.suspending import Resumption, Suspend
    from handrail.tools import Tool, tool

__all__ = [
    "Agent",
    "App",
    "Approval",
    "Budget",
    "Client",
    "Context",
    "Diff",
    "HandrailError",
    "NotPerformed",
    "Resumption",
    "Suspend",
    "Tool",
    "connector",
    "tool",
]

_HOMES = {
    "Agent": "agents",
    "App": "agents",
    "Approval": "approvals",
    "Budget": "agents",
    "Client": "client",
    "Context": "context",
    "Diff": "diff",
    "HandrailError": "errors",
    "NotPerformed": "errors",
    "Resumption": "suspending",
    "Suspend": "suspending",
    "Tool": "tools",
    "connector": "agents",
    "tool": "tools",
}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `handrail --help` and the workflow sandbox pay for none of it.
    if name not in _HOMES:
        raise AttributeError(f"module 'handrail' has no attribute {name!r}")
    return getattr(import_module(f"handrail.{_HOMES[name]}"), name)
