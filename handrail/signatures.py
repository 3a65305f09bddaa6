"""Reads a Python function as a tool: its JSON Schema, and how to call it with JSON arguments."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_args, get_type_hints

import docstring_parser
from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from handrail.context import Context
from handrail.errors import ConfigError, InvalidArguments
from handrail.schemas import Schema, validation_problem
from handrail.text import one_line, storable, to_json


class _WithoutTitles(GenerateJsonSchema):
    """Titles only repeat the names, and every prompt would pay for them."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Signature:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._name = name
        docstring = docstring_parser.parse(inspect.getdoc(function) or "")
        self.description = (docstring.description or "").strip()
        notes = {parameter.arg_name: parameter.description for parameter in docstring.params}
        hints = _hints(function, name)
        self._names: list[str] = []
        fields: dict[str, Any] = {}
        for parameter in inspect.signature(function).parameters.values():
            if _is_context(parameter.name, hints):
                continue
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise ConfigError(f"tool {name!r}: `{parameter}` cannot be passed by name")
            if parameter.name not in hints:
                raise ConfigError(f"tool {name!r}: give `{parameter.name}` a type annotation")
            # Fields are numbered, so that `json`, `schema` or `_id` can be a parameter's name.
            fields[f"field_{len(self._names)}"] = _field(
                parameter, hints, notes.get(parameter.name)
            )
            self._names.append(parameter.name)
        try:
            settings = ConfigDict(extra="forbid", allow_inf_nan=False)
            self._model = create_model(name, __config__=settings, **fields)
            self.schema: Schema = self._model.model_json_schema(schema_generator=_WithoutTitles)
        except PydanticUserError as error:
            reason = error.message.split(". ")[0]
            raise ConfigError(f"tool {name!r} has a parameter that is not JSON: {reason}") from None
        del self.schema["title"]

    def normalise(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments as the function will get them, with defaults filled in."""
        model = self._validated(arguments)
        try:
            values: dict[str, Any] = storable(
                model.model_dump(mode="json", by_alias=True, round_trip=True, warnings=False)
            )
        except ValueError as error:
            raise InvalidArguments(str(error)) from None
        return values

    def adapt(self, function: Callable[..., Any], *, extra: str = "") -> Callable[..., Any]:
        """Wrap the tool's function, or a hook that names some of its parameters.

        The wrapper takes `(ctx, arguments)`, and then the value of `extra` if that is named.
        """
        hints = _hints(function, self._name)
        parameters = inspect.signature(function).parameters.values()
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        contexts = [p.name for p in named if _is_context(p.name, hints)]
        for parameter in named:
            known = parameter.name in (*contexts, *self._names, extra)
            if not known and parameter.default is parameter.empty:
                raise ConfigError(
                    f"tool {self._name!r}: a hook asks for `{parameter.name}`, "
                    f"but the tool's parameters are: {', '.join(self._names) or 'none'}"
                )
        wanted = {parameter.name for parameter in named}

        def keywords(ctx: Context, arguments: dict[str, Any], *rest: Any) -> dict[str, Any]:
            model = self._validated(arguments)
            values = dict(zip([extra], rest, strict=False))
            values |= {name: getattr(model, f"field_{n}") for n, name in enumerate(self._names)}
            chosen = {name: value for name, value in values.items() if takes_all or name in wanted}
            return chosen | dict.fromkeys(contexts, ctx)

        async def call_async(*given: Any) -> Any:
            return await function(**keywords(*given))

        def call(*given: Any) -> Any:
            return function(**keywords(*given))

        return call_async if inspect.iscoroutinefunction(function) else call

    def _validated(self, arguments: dict[str, Any]) -> Any:
        try:
            return self._model.model_validate_json(to_json(arguments))
        except ValidationError as error:
            raise InvalidArguments(validation_problem(error)) from None
        except Exception as error:  # The author's own validator.
            raise InvalidArguments(one_line(f"{type(error).__name__}: {error}")) from None


def _hints(function: Callable[..., Any], tool: str) -> dict[str, Any]:
    if not inspect.isroutine(function):
        given = inspect.signature(function).parameters.values()
        return {p.name: p.annotation for p in given if p.annotation is not p.empty}
    try:
        return get_type_hints(function, include_extras=True)
    except NameError as error:
        raise ConfigError(f"tool {tool!r} has an annotation that cannot be read: {error}") from None


def _is_context(name: str, hints: dict[str, Any]) -> bool:
    if name not in hints:
        return name == "ctx"
    return hints[name] is Context or Context in get_args(hints[name])


def _field(parameter: inspect.Parameter, hints: dict[str, Any], note: str | None) -> Any:
    naming = Field(alias=parameter.name, description=note) if note else Field(alias=parameter.name)
    default = ... if parameter.default is parameter.empty else parameter.default
    if isinstance(default, FieldInfo):
        return Annotated[hints[parameter.name], default, naming]
    return Annotated[hints[parameter.name], naming], default
