"""Builds the Typer application. A command's parameters are derived from its tool's schema."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from inspect import Parameter, Signature, signature
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from typer import Argument, Option, Typer
from typer.core import TyperCommand
from typer.main import get_command

from boresight.errors import BoresightError

if TYPE_CHECKING:
    from boresight.tools.base import Tool

type Parser = Callable[[Any], object]
_TIME_EXAMPLES = '06:02, yesterday or "2027-01-31 06:02"'
_POSITIONAL_FIELDS = (
    "data",
    "folder",
    "query",
    "sensor",
    "sites",
    "source",
    "world",
)  # if required
_READ_OPTIONS = ("label", "columns", "beams", "first_beam", "clock_offset_s")  # listed last
_create_typer = partial(
    Typer, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)


class OptionSpec(NamedTuple):
    """Overrides of what a field's name, type and description give."""

    help: str | None = None
    flags: tuple[str, ...] = ()
    metavar: str | None = None
    parse: Parser | None = None
    is_positional: bool = False


def parse_column_roles(columns: list[str]) -> dict[str, str]:
    pairs = [pair.partition("=") for pair in columns]
    for role, separator, _ in pairs:
        if not separator:
            message, fix = f'--column "{role}" names no role.', "Write it as in lat=Latitude."
            raise BoresightError("bad_argument", message, fix, "columns")
    return {role.strip(): column for role, _, column in pairs}


def split_list(text: str) -> list[str]:
    return text.lower().replace(",", " ").split()


def parse_time(text: str, is_start: bool) -> str:
    """Return `text` as an ISO time. A period gives its start if `is_start`, else its end."""
    try:
        return datetime.fromisoformat(text).isoformat()
    except ValueError:
        from boresight.agents.operator.times import parse_period

        if (period := parse_period(text, datetime.now().astimezone())) is None:
            message, fix = f'"{text}" is no time or date.', f"Write it like {_TIME_EXAMPLES}."
            raise BoresightError("bad_time", message, fix, "time") from None
        return (period.since if is_start else period.until).isoformat()


_SHARED_SPECS = {  # by field name
    "accuracy": OptionSpec("The target, 0 to 1, of sites that list none."),
    "columns": OptionSpec(
        "A column's role, as in height_ft=Alt.", metavar="ROLE=COLUMN", parse=parse_column_roles
    ),
    "family": OptionSpec(
        "auto, hybrid, geometric, nearest; enwar, the bundle for `control`; or for the near field "
        "nf-track, nf-gru, nf-lstm, nf-rnn, nf-scratch, kalman."
    ),
    "neighbours": OptionSpec(
        metavar="EAST,NORTH,HEIGHT", parse=lambda positions: list(map(split_list, positions))
    ),
    "sensor": OptionSpec(parse=str.lower),
}


def _build_parameter(
    tool: Tool[Any, Any], name: str, spec: OptionSpec
) -> tuple[Parameter, Parser | None]:
    """Return the Typer parameter for `tool`'s field `name`, and the parser of its value, if any.

    A collection of choices is comma-separated. Any other collection is a repeated option with a
    singular name. Choices and bounds are left to the tool, whose errors name the field.
    """
    field = tool.arguments.model_fields[name]
    is_required = field.is_required()
    default: Any = Parameter.empty if is_required else field.get_default(call_default_factory=True)
    value_type, flag, hint = _unwrap_type(field.annotation), name.replace("_", "-"), ""
    parse: Parser | None = None
    if is_data_list := field.annotation in (str | list[str], str | list[str] | None):
        value_type, parse = list[str], lambda values: values[0] if len(values) == 1 else values
    elif get_origin(value_type) is Literal:
        value_type, hint = type(get_args(value_type)[0]), f"One of {_format_choices(value_type)}."
    elif get_origin(value_type) in (list, tuple, dict):
        if get_origin(item_type := get_args(value_type)[0]) is Literal:
            hint = f"From {_format_choices(item_type)}, with commas."
            if default and default != get_args(item_type):
                hint += f" Default: {', '.join(default)}."
            value_type, default, parse = str, None, split_list
        else:
            value_type, default, flag, hint = list[str], None, flag.removesuffix("s"), "Repeatable."
    elif value_type is datetime:
        value_type, parse = str, partial(parse_time, is_start=name == "since")
        hint = f"Write it like {_TIME_EXAMPLES}."
    elif isinstance(default, Path):  # a file of the package, which the tool finds itself
        default = None
    elif default is True:
        flag = f"{flag}/--no-{flag}"
    help_text = f"{spec.help or tool.describe_argument(name)} {hint}".strip()
    option = Option(*spec.flags or [f"--{flag}"], help=help_text, metavar=spec.metavar)
    is_positional = (
        spec.is_positional or is_data_list or (name in _POSITIONAL_FIELDS and is_required)
    )
    parameter_info = Argument(help=help_text) if is_positional else option
    annotation: Any = Annotated[value_type, parameter_info]
    parameter = Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
    return parameter, spec.parse or parse


def _unwrap_type(annotation: Any) -> Any:
    """Return `annotation` without None and constraints. A union that includes str gives str."""
    if get_origin(annotation) not in (Union, Annotated):
        return annotation
    members = get_args(annotation)
    return str if str in members else _unwrap_type(members[0])


def _format_choices(literal_type: Any) -> str:
    return ", ".join(map(str, get_args(literal_type)))


@dataclass(frozen=True)
class CommandSpec:
    """A command that has one parameter for each field of its tool's schema.

    tool: MODULE:NAME under `boresight`, or None if `handler` declares every parameter.
    handler: MODULE:NAME under `boresight.app.cli`. With a tool, it receives the tool and its
        argument values first. Its other parameters are Typer options.
    omitted: the fields that have no option.
    """

    help: str
    tool: str | None = None
    omitted: Collection[str] = ()
    specs: Mapping[str, OptionSpec] = field(default_factory=dict)
    handler: str = "handlers:run_tool"
    context_settings: dict[str, Any] | None = None

    def build_command(self) -> Any:
        """Import the handler and the tool, and return the complete Typer command."""
        callback = resolve_name(f"boresight.app.cli.{self.handler}")
        if self.tool:
            callback = self._bind_tool(callback, resolve_name(f"boresight.{self.tool}"))
        app = _create_typer()
        app.command(help=self.help, context_settings=self.context_settings)(callback)
        return get_command(app)

    def _bind_tool(self, handler: Callable[..., None], tool: Tool[Any, Any]) -> Callable[..., None]:
        """Return a function whose signature has the tool's fields, then the handler's options."""
        fields, specs = tool.arguments.model_fields, {**_SHARED_SPECS, **self.specs}
        names = [name for name in fields if name not in self.omitted]
        names.sort(key=lambda name: (not fields[name].is_required(), name in _READ_OPTIONS))
        parameters, parsers = [], {}
        for name in names:
            parameter, parsers[name] = _build_parameter(tool, name, specs.get(name, OptionSpec()))
            parameters.append(parameter)
        for parameter in list(signature(handler).parameters.values())[2:]:
            parameters.append(parameter.replace(kind=Parameter.KEYWORD_ONLY))

        def call_handler(**options: Any) -> None:
            values = {}
            for name, parse in parsers.items():
                if (value := options.pop(name)) is not None and parse:
                    value = parse(value)
                if value not in (None, []):  # otherwise the tool's default applies
                    values[name] = value
            handler(tool, values, **options)

        call_handler.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        return call_handler


class GroupSpec(NamedTuple):
    help: str
    commands: Mapping[str, CommandSpec | GroupSpec]


class _LazyCommand(TyperCommand):
    """A name and a help text. Its `callback` builds the complete command, only on invocation."""

    def make_context(self, *args: Any, **kwargs: Any) -> Any:
        assert self.callback is not None
        return self.callback().make_context(*args, **kwargs)


def build_app(group: GroupSpec) -> Typer:
    app = _create_typer(help=group.help, no_args_is_help=True)
    for name, spec in group.commands.items():
        if isinstance(spec, GroupSpec):
            app.add_typer(build_app(spec), name=name)
        else:  # in an unnamed group, as Typer would list direct commands before all groups
            app.add_typer(unnamed_group := Typer())
            unnamed_group.command(name, cls=_LazyCommand, help=spec.help)(spec.build_command)
    return app
