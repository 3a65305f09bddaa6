"""An agent to try a deployment with: once a person approves, a worker prints a notice."""

import json

from handrail import Agent, App, Budget, Context, tool


@tool(effect="irreversible")
def post_notice(ctx: Context, text: str) -> str:
    """Post a notice for everyone to read."""
    print(json.dumps({"notice": text, "run_id": ctx.run_id}), flush=True)
    return "Posted."


app = App(
    Agent(
        "herald",
        model="small",
        instructions="Post one short notice that says what the user wants to be known.",
        tools=[post_notice],
        budget=Budget(steps=5, wall="10m"),
    )
)
