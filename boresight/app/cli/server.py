"""Commands that serve the web UI, the REST API, MCP and the LLM."""

import gc
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from boresight.app.cli.output import Json, print_text, show_json, show_result
from boresight.confinement import confine, get_data_roots
from boresight.errors import BoresightError
from boresight.llm.vllm_launch import LlmFamily, find_vllm, plan_launch
from boresight.settings import Settings

DataRoots = Annotated[
    list[Path] | None,
    Option(help="A folder that callers may use; repeat for more. Default: only the workspace."),
]


def serve_http(
    host: Annotated[
        str, Option(help="Beyond loopback, BORESIGHT_API_TOKEN must be set.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 7860,
    data_root: DataRoots = None,
    allow_host: Annotated[
        list[str] | None, Option(help="Another name that the server is reached by.")
    ] = None,
    as_json: Json = False,
) -> None:
    from boresight.app.server.auth import AccessPolicy
    from boresight.app.server.middleware import configure_logging

    access = AccessPolicy(host, tuple(allow_host or ()), Settings().api_token)
    _restrict_file_access(data_root)
    configure_logging()
    with _create_listener(host, port) as listener:  # before the slow imports, to fail fast
        with _exempt_from_gc():
            from boresight.app.registry import Registry
            from boresight.app.server.application import build_app, run_server

        with Registry() as service, suppress(KeyboardInterrupt):
            app = build_app(service, access)
            url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
            roots = [str(root) for root in get_data_roots() or ()]
            if as_json:
                show_json({"url": url, "data_roots": roots})
            else:
                print_text(
                    f"Boresight is at {url}, with its API at /docs and MCP at /mcp.", bold=True
                )
                shared_roots = ", ".join([*roots, str(Settings().home / "data")])
                print_text(
                    f"Callers can use the files in {shared_roots}; --data-root adds a directory."
                )
                print_text("Ctrl-C stops it.")
            run_server(app, service, listener)


def serve_mcp(
    data_root: DataRoots = None,
    tools: Annotated[str, Option(help="The tools and profiles to list, with commas between.")] = "",
    as_json: Json = False,
) -> None:
    import anyio

    from boresight.app.server.middleware import configure_logging

    _restrict_file_access(data_root)
    configure_logging()
    with _exempt_from_gc():
        from boresight.app.registry import Registry
        from boresight.app.server.mcp import serve_stdio

    with Registry() as service, suppress(KeyboardInterrupt):
        anyio.run(serve_stdio, service, tools)


def serve_llm(
    family: Annotated[LlmFamily, Argument(help="Chooses the flags and the default model.")],
    further: Annotated[
        list[str] | None, Argument(help="More arguments for `vllm serve`, after a --.")
    ] = None,
    model: Annotated[
        str | None, Option(help="A hub name or a folder, in place of the family's 8B model.")
    ] = None,
    host: Annotated[
        str, Option(help="Beyond loopback, BORESIGHT_LLM_API_KEY must be set.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535)] = 8000,
    dry_run: Annotated[bool, Option("--dry-run", help="Only print the command.")] = False,
    as_json: Json = False,
) -> None:
    api_key = Settings().llm_api_key
    vllm = find_vllm()
    launch = plan_launch(vllm, family, model, host, port, api_key, further or ())
    if dry_run:
        show_result(launch, as_json)
        return
    vllm.install()
    show_result(launch, as_json)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs to stdout
    # vLLM replaces this process, so that it receives signals and sets the exit status.
    os.execve(vllm.program, launch.command, launch.build_process_environment(api_key))


def _restrict_file_access(roots: list[Path] | None) -> None:
    """Share `roots` and the workspace. Without roots, relative paths start in its data/."""
    confine(roots or [])
    if roots:
        return
    settings = Settings()
    # Settings are read again after the change of directory, and by the workers.
    os.environ["BORESIGHT_HOME"] = str(settings.home)
    os.environ["BORESIGHT_CACHE_DIR"] = str(settings.cache_dir)
    for name, value in settings:
        is_local_model = name == "embedding_model" or ("llm_model" in name and not settings.llm_url)
        if is_local_model and value and Path(value).is_dir():
            os.environ[f"BORESIGHT_{name.upper()}"] = str(Path(value).absolute())
    (data_directory := settings.home / "data").mkdir(parents=True, exist_ok=True)
    os.chdir(data_directory)


@contextmanager
def _exempt_from_gc() -> Iterator[None]:
    """Freeze the objects created in this context, as GC pauses would stall a live link."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _create_listener(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        message = f"{host}:{port} cannot be listened on: {error.strerror}."
        raise BoresightError("bad_address", message, "Change --port or --host.", "port") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # avoids a 40 ms delay
    return listener
