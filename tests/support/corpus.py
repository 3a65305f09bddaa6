"""The public recordings, for tests marked `corpus`. Their text is data, injections and all."""

import asyncio
import json
from pathlib import Path

DATA = Path(__file__).resolve().parents[3] / "shared" / "data"


def load(path):
    return json.loads((DATA / path).read_bytes())


def goal_of(number, text):
    """Recordings share first messages, so a goal also says which one the model is to play."""
    return f"[{number}] {text}"


def number_in(goal):
    return int(goal[1 : goal.index("]")])


async def play_all(play, count, at_once=8):
    """The results of `play(0)` to `play(count - 1)`, several at a time."""
    turn = asyncio.Semaphore(at_once)

    async def in_turn(number):
        async with turn:
            return await play(number)

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(in_turn(number)) for number in range(count)]
    return [task.result() for task in tasks]


def report(capsys, title, figures):
    with capsys.disabled():
        print(f"\n{title}", *(f"  {name}: {count}" for name, count in figures.items()), sep="\n")
