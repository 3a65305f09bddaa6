"""A call that its server ends with questions, and wants again with the answers."""

import mcp_types as types
from pydantic import BaseModel

from handrail.connectors import questions
from handrail.connectors.questions import Json
from handrail.suspending import Suspend


class Rounds(BaseModel):
    """What the run records of a call that is to be sent again, with answers."""

    revision: str = ""
    """Of the grant under which the call was first sent."""
    number: int = 0
    request_state: str | None = None
    asked: dict[str, questions.Elicitation] = {}
    """The last round's questions, by the server's key."""
    answers: dict[str, Json] = {}
    """By fingerprint."""
    mid_call: bool = False
    """An older server asked, and will ask again in the middle of the next round."""

    @property
    def unanswered(self) -> questions.Elicitation | None:
        todo = (q for q in self.asked.values() if questions.fingerprint(q) not in self.answers)
        return next(todo, None)

    @property
    def declined(self) -> bool:
        return any(map(questions.is_declined, self.answers.values()))

    def suspension(self, problem: str = "") -> Suspend:
        state = self.model_dump(exclude_defaults=True)
        if asked := self.unanswered:
            return questions.question(asked, state, problem=problem, repeatable=False)
        return Suspend(state=state, again_in=min(0.25 * self.number, 5))

    def responses(self) -> dict[str, types.ElicitResult] | None:
        if self.mid_call or not self.asked:
            return None
        answers = {key: self.answers[questions.fingerprint(q)] for key, q in self.asked.items()}
        return {key: types.ElicitResult.model_validate(answer) for key, answer in answers.items()}
