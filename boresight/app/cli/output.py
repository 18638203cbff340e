"""Terminal output. Results go to stdout, and everything else to stderr."""

import json
import re
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from boresight.errors import BoresightError

if TYPE_CHECKING:
    from pydantic import BaseModel

Json = Annotated[bool, typer.Option("--json", help="Write only JSON to stdout, and never prompt.")]
EXIT_BAD_INPUT = 2
# File names and cells are the user's text, and must not move the cursor or colour the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def print_text(text: str, *, err: bool = False, dim: bool = False, bold: bool = False) -> None:
    typer.secho(_CONTROL_CHARACTERS.sub("?", text), err=err, dim=dim or None, bold=bold or None)


def show_result(result: BaseModel, as_json: bool) -> None:
    """Print the result's short text, then any `format_details()` and the paths of `artifacts`."""
    if as_json:
        show_json(result.model_dump(mode="json"))
        return
    details = result.format_details() if hasattr(result, "format_details") else ""
    paths = "\n".join(f"File: {path}" for path in getattr(result, "artifacts", ()))
    print_text("\n\n".join(filter(None, [str(result), details, paths])))


def show_json(value: object) -> None:
    sys.stdout.write(json.dumps(value) + "\n")
    sys.stdout.flush()


def show_error(error: BoresightError, as_json: bool, **extra_fields: object) -> int:
    if as_json:
        show_json({**extra_fields, "error": error.to_dict()})
    else:
        print_text(f"Error: {error}", err=True)
    return EXIT_BAD_INPUT
