"""One module for each contender. Its `opened(temporal_address)` yields a `Runtime`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from benchmarks.side_by_side.workload import Script


@dataclass(frozen=True)
class Contender:
    module: str
    on_temporal: bool


CONTENDERS = {
    "handrail": Contender("handrail", on_temporal=True),
    "floor": Contender("floor", on_temporal=False),
    "temporal-loop": Contender("temporal_loop", on_temporal=True),
    "pydantic-ai": Contender("pydantic_ai", on_temporal=True),
    "openai-agents": Contender("openai_agents", on_temporal=True),
    "langgraph": Contender("langgraph", on_temporal=False),
    "dbos": Contender("dbos", on_temporal=False),
}
FRAMEWORKS = ("pydantic-ai", "openai-agents")
TEMPORAL_PEERS = ("temporal-loop", *FRAMEWORKS)


class Runtime(ABC):
    @abstractmethod
    async def start(self, script: Script) -> str:
        """Returns the run's handle, which on Temporal is its workflow's id."""

    @abstractmethod
    async def result(self, handle: str) -> object:
        """The run's answer, once it has one."""

    async def settle(self, handle: str) -> None:
        """Wait for any work that the runtime does for a run after answering."""
        return

    async def workers_lost(self, handles: list[str]) -> int | None:
        """How often these runs gave a worker up for lost, if the runtime records that."""
        return None
