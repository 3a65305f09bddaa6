"""LangGraph on SQLite, with each checkpoint stored before the next step begins."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from benchmarks.side_by_side import workload
from benchmarks.side_by_side.contenders import Runtime
from benchmarks.side_by_side.contenders.in_process import InProcess


@asynccontextmanager
async def opened(_: None) -> AsyncIterator[Runtime]:
    async with AsyncSqliteSaver.from_conn_string(str(workload.folder() / "store.db")) as saver:
        graph = create_agent(
            ChatOpenAI(model=workload.MODEL, use_responses_api=False),
            [workload.read, workload.write],
            system_prompt=workload.INSTRUCTIONS,
            checkpointer=saver,
        )

        async def run(script: workload.Script) -> object:
            state = await graph.ainvoke(
                {"messages": [{"role": "user", "content": script.goal}]},
                {"configurable": {"thread_id": script.job}, "recursion_limit": workload.MAX_TURNS},
                durability="sync",
            )
            return state["messages"][-1].content

        yield InProcess(run)
