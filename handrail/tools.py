"""Tools: the only way in which a run touches the world."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from string import Formatter
from typing import Any, TypedDict, Unpack, overload

from handrail import limits
from handrail.approvals import Approval
from handrail.engine.terms import EFFECTS, MAIN_QUEUE, Effect, Kind, Pace
from handrail.errors import ConfigError, InvalidArguments, choices
from handrail.schemas import Schema, check_schema, schema_problem
from handrail.signatures import Signature
from handrail.units import Duration, parse_duration

Function = Callable[..., Any]
Arguments = dict[str, Any]

NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
HOOKS = {"preview": "", "reconcile": "", "undo": "result", "resume": "resumption"}
"""Each with the name of what it gets beside the tool's arguments."""


class ToolOptions(TypedDict, total=False):
    """The keyword options of `@tool` and `Tool.from_schema`; `Tool` describes each."""

    effect: Effect
    timeout: Duration
    max_output: int
    idempotent: bool
    dedupe: bool
    once_per: str | None
    approval: Approval | None
    preview: Function | None
    reconcile: Function | None
    undo: Function | None
    resume: Function | None
    queue: str


@dataclass(frozen=True, kw_only=True, eq=False)
class Tool:
    """Make one with `@tool` or `Tool.from_schema`. The handler and hooks may be sync or async."""

    name: str
    description: str
    parameters: Schema
    handler: Function
    """Takes `(ctx, arguments)`."""
    effect: Effect = "irreversible"
    timeout: Duration = "60s"
    max_output: int = 24_000
    """How many characters of a result the model sees at once. It can page through the rest."""
    idempotent: bool = False
    """Repeating the write under the same `ctx.idempotency_key` is safe."""
    dedupe: bool = True
    """An identical call gets the recorded result in place of a second write."""
    once_per: str | None = None
    """A business key such as "{invoice}": once per tenant and tool, across runs."""
    approval: Approval | None = None
    preview: Function | None = None
    """Returns a `Diff` or text, and changes nothing."""
    reconcile: Function | None = None
    """After an unknown outcome, returns the result if the write happened, raises `NotPerformed`
    (or returns False) if it did not, and returns None if it cannot tell."""
    undo: Function | None = None
    """Reverses the write for `cancel --undo`. It also gets the recorded `result`."""
    resume: Function | None = None
    """Goes on with a call that raised `Suspend`. It also gets a `resumption`."""
    queue: str = MAIN_QUEUE
    """Its handler and hooks run only on a worker that was started with this `--queue`."""
    kind: Kind = field(default="code", repr=False)
    pace: Pace | None = field(default=None, repr=False)
    function: Function | None = field(default=None, repr=False)
    signature: Signature | None = field(default=None, repr=False)

    @classmethod
    def from_schema(
        cls,
        name: str,
        description: str,
        parameters: Schema,
        handler: Function,
        **options: Unpack[ToolOptions],
    ) -> "Tool":
        """A tool from a ready JSON Schema. The handler and hooks take `(ctx, arguments)`."""
        check_schema(parameters, f"tool {name!r}")
        if parameters.get("type", "object") != "object":
            raise ConfigError(f'tool {name!r}: its parameters must have the type "object"')
        return cls(
            name=name, description=description, parameters=parameters, handler=handler, **options
        )

    def __post_init__(self) -> None:
        try:
            self._check()
        except ConfigError as error:
            raise ConfigError(f"tool {self.name!r}: {error}") from None

    def _check(self) -> None:
        if not NAME.fullmatch(self.name):
            raise ConfigError("a name is 1 to 64 letters, digits, `_` or `-`")
        if not NAME.fullmatch(self.queue):
            raise ConfigError("a queue's name is 1 to 64 letters, digits, `_` or `-`")
        if self.effect not in EFFECTS:
            raise ConfigError(f"no effect {self.effect!r}. {choices(str(self.effect), EFFECTS)}")
        if self.seconds > limits.TOOL_SECONDS:
            raise ConfigError("a timeout is at most 24 hours")
        if self.max_output < 1:
            raise ConfigError("max_output must be above zero")
        for option in ("once_per", "approval", "preview", "reconcile", "undo"):
            if self.effect == "read" and getattr(self, option):
                raise ConfigError(f"`{option}` is for writes, and this tool only reads")
        if self.once_per is not None and not self.dedupe:
            raise ConfigError("`once_per` and `dedupe=False` contradict each other")
        known = self.parameters.get("properties", {})
        for name in (*key_fields(self.once_per or ""), self.approval and self.approval.argument):
            if name is not None and name not in known:
                raise ConfigError(f"it has no argument {name!r}. {choices(str(name), known)}")
        if self.once_per is not None and not key_fields(self.once_per):
            raise ConfigError(f'`once_per` names no argument. Write "{{{self.once_per}}}"')

    @property
    def seconds(self) -> float:
        return parse_duration(self.timeout)

    def validate(self, arguments: Arguments) -> Arguments:
        """The arguments as they would run. Raises `InvalidArguments`."""
        if self.signature:
            return self.signature.normalise(arguments)
        if problem := schema_problem(self.parameters, arguments):
            raise InvalidArguments(problem)
        return arguments

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the undecorated function, as a unit test would. No guard applies."""
        return (self.function or self.handler)(*args, **kwargs)


def key_fields(template: str) -> list[str]:
    """The arguments that a `once_per` template names."""
    try:
        return [name for _, name, _, _ in Formatter().parse(template) if name is not None]
    except ValueError as error:
        raise ConfigError(f"`once_per` is not a template: {error}") from None


@overload
def tool(function: Function, /) -> Tool: ...
@overload
def tool(
    *, name: str | None = None, description: str | None = None, **options: Unpack[ToolOptions]
) -> Callable[[Function], Tool]: ...
def tool(
    function: Function | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    **options: Unpack[ToolOptions],
) -> Tool | Callable[[Function], Tool]:
    """Make a function a tool. Its schema and description come from its signature and docstring.

    A hook names whichever of the tool's parameters it needs.
    """

    def decorate(function: Function) -> Tool:
        tool_name = name or function.__name__
        signature = Signature(function, tool_name)
        adapted: dict[str, Any] = dict(options)
        for hook, extra in HOOKS.items():
            if given := adapted.get(hook):
                adapted[hook] = signature.adapt(given, extra=extra)
        return Tool(
            name=tool_name,
            description=description or signature.description,
            parameters=signature.schema,
            handler=signature.adapt(function),
            function=function,
            signature=signature,
            **adapted,
        )

    if function is not None and not callable(function):
        raise ConfigError(f"@tool takes keywords: write @tool(effect={function!r})")
    return decorate(function) if function else decorate
