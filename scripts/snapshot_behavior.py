"""Write the observable behaviour of this checkout as text, to diff across a refactoring.

Only the CLI and documented names are used. On one machine, every file but startup_times.txt
is deterministic. The `street` section (blockage and handover) runs only if --sections names it,
because its ray tracing is slow.
"""

import argparse
import inspect
import io
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import tomllib
from annotationlib import Format
from collections.abc import Iterator
from contextlib import chdir, redirect_stdout
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
CLI_ADDRESS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"][
    "boresight"
]
HEAVY_LIBRARIES = """chromadb fastapi gradio h5py langchain_core langgraph llama_index matplotlib
    numpy onnxruntime openai openvino pandas PIL pyarrow ray scipy sklearn sqlalchemy torch
    transformers trimesh""".split()  # noqa: SIM905
VOLATILE_KEY = re.compile(r"latency|_ms$|^(at|created|plot|ratings|training_s)$")


def run_cli(command: str) -> str:
    """Run `boresight COMMAND` in this process and return its stdout."""
    sys.argv = ["boresight", *command.split()]
    with redirect_stdout(io.StringIO()) as output:
        try:
            resolve_name(CLI_ADDRESS)()
        except SystemExit as error:
            if error.code:
                raise RuntimeError(f"{command} failed: {output.getvalue()}") from error
    return output.getvalue()


def normalize_value(value: Any) -> Any:
    """Return `value` as JSON types, with 4 significant digits and without timings or run IDs."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {k: normalize_value(v) for k, v in value.items() if not VOLATILE_KEY.search(str(k))}
    if isinstance(value, list | tuple):
        return [normalize_value(item) for item in value]
    return float(f"{value:.4g}") if isinstance(value, float) else value


def format_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(normalize_value(value), indent=indent, sort_keys=True)


def run_json_command(command: str) -> str:
    return f"$ {command}\n{format_json(json.loads(run_cli(f'{command} --json')), 1)}"


@cache
def simulate_flights(seed: int, steps: int = 600) -> str:
    command = f"simulate drone drone-{seed} --steps {steps} --seed {seed} --no-camera --json"
    return str(json.loads(run_cli(command))["table"])


def list_key_paths(value: Any, prefix: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{prefix}.{key}"
            yield from list_key_paths(item, f"{prefix}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from list_key_paths(item, f"{prefix}[]")


def snapshot_model(name: str, data: str, options: str, test_data: str) -> Iterator[str]:
    """Train, evaluate and predict, then list the stored card keys and tensor keys."""
    from safetensors.numpy import load_file

    yield run_json_command(f"train {data} --name {name} --epochs 1 --seed 0 {options}")
    yield run_json_command(f"evaluate {test_data} --model {name}")
    yield run_json_command(f"predict {test_data} --model {name} --out {name}.csv")
    predictions = Path(f"{name}.csv").read_text()
    yield re.sub(r"\d+\.\d+(e-?\d+)?", lambda match: f"{float(match[0]):.3f}", predictions)
    for path in sorted(Path("home/models", name).rglob("*.*")):
        if path.suffix == ".json":
            keys = set(list_key_paths(json.loads(path.read_text())))
        else:
            keys = {f"{key} {value.dtype} {value.shape}" for key, value in load_file(path).items()}
        yield from (f"{path.relative_to('home/models')} {key}" for key in sorted(keys))


def snapshot_help(command: str = "") -> Iterator[str]:
    text = run_cli(f"{command} --help")
    yield text
    for name in re.findall(r"^  (\S+)", text.partition("\nCommands:\n")[2], re.MULTILINE):
        yield from snapshot_help(f"{command} {name}")


def snapshot_tools() -> Iterator[str]:
    from boresight.app.langchain import langchain_tools
    from boresight.app.registry import Registry

    with Registry() as service:
        for tool in sorted(langchain_tools(service, "all"), key=lambda tool: tool.name):
            yield f"## {tool.name}\n{tool.description}\n{json.dumps(tool.args_schema, indent=1)}"


def format_signature(value: Any) -> str:
    """Return the signature without the module paths and addresses that a move changes."""
    try:
        signature = str(inspect.signature(value, annotation_format=Format.STRING))
    except TypeError, ValueError:
        return ""
    return re.sub(r"boresight(\.[a-z_]+)*\.| at 0x\w+", "", signature)


def snapshot_imports() -> Iterator[str]:
    import boresight

    text = "".join(path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    names = {f"boresight.{name}" for name in boresight.__all__}
    names |= set(re.findall(r"`(boresight(?:\.\w+){2,})`", text))
    for module, imported in re.findall(r"^ *from (boresight\S*) import (.+)", text, re.MULTILINE):
        names |= {f"{module}.{name.strip()}" for name in imported.split(",")}
    for name in sorted(names):
        try:
            value = resolve_name(":".join(name.rsplit(".", 1)))
        except (ImportError, AttributeError) as error:
            yield f"{name} FAILS: {error}"
            continue
        yield name + format_signature(value)
        bases = [base for base in getattr(value, "__mro__", ()) if "boresight" in base.__module__]
        members = {key for base in bases for key in (*vars(base), *base.__annotations__)}
        for member in sorted(key for key in members if not key.startswith("_")):
            yield f"    {member}{format_signature(getattr(value, member, None))}"


def snapshot_beams() -> Iterator[str]:
    import pandas as pd

    import boresight

    data, test_data = simulate_flights(0), simulate_flights(1, 150)
    yield run_json_command(f"inspect {data}")
    rows = pd.read_csv(test_data).head(60)
    fixes = rows[["lat", "lon", "height_m"]]
    powers = rows.filter(regex=r"^pwr_").to_numpy()
    for name in ("geometric", "hybrid"):
        yield from snapshot_model(name, data, f"--family {name}", test_data)
        yield run_json_command(f"track {test_data} --model {name} --budget 3.2")
        tracker, fleet = boresight.Tracker(name, budget=3.2), boresight.Fleet(name, budget=3.2)
        forecaster = boresight.Forecaster(name)
        for index, fix in enumerate(fixes.to_dict("records")):
            beams = tracker.propose(fix)
            serving_beam = tracker.observe({beam: powers[index, beam - 1] for beam in beams})
            yield f"{name} tracker {index} {format_json([beams, serving_beam])}"
            forecast = forecaster.step(fix)
            fields = forecast.inputs, forecast.beams, forecast.chances, forecast.sweep_sets
            yield f"{name} forecaster {index} {format_json(fields)}"
        for index in range(30):  # drone 0 replays the first 30 rows, and drone 30 the rest
            probes = fleet.propose(fixes.iloc[[index, index + 30]].assign(drone=[0, 30]))
            served = fleet.observe(powers[index + probes.drone.astype(int), probes.beam - 1])
            fields = probes.drone, probes.beam, served.beam, served.drifting
            yield f"{name} fleet {index} {format_json(fields)}"


def snapshot_control(name: str, data: str) -> Iterator[str]:
    """GPS only, because routing among several sensors depends on their measured latencies."""
    yield from snapshot_model(name, data, "--family enwar --inputs gps", data)
    options = "--rule ahead --deadline-ms 60000"  # so that no step falls back on a slow machine
    yield run_json_command(f"control {data} --model {name} --out {name}.jsonl {options}")
    yield from map(format_json, map(json.loads, Path(f"{name}.jsonl").read_text().splitlines()))


def snapshot_street() -> Iterator[str]:
    run_cli("simulate street street --steps 300 --seed 4 --size small")
    yield from snapshot_control("enwar", "street")


def measure_startup(times_path: Path) -> Iterator[str]:
    """Yield each entry point's heavy imports; write its least CPU time of 2 to `times_path`."""
    cli = f"import pkgutil; sys.argv[1:] = {{}}; pkgutil.resolve_name({CLI_ADDRESS!r})()"
    programs = {
        "--help": cli.format(["--help"]),
        "inspect": cli.format(["inspect", simulate_flights(0)]),
        "import boresight.agents.task": "import boresight.agents.task",
        "import boresight.app.registry": "import boresight.app.registry",
    }
    prefix = "import atexit, sys, time; atexit.register(lambda: print('\\n', time.process_time(), "
    prefix += "*sys.modules)); "
    with times_path.open("w") as times_file:
        for name, program in programs.items():
            command = [sys.executable, "-c", prefix + program]
            outputs = [subprocess.check_output(command, text=True) for _ in range(2)]
            reports = [output.splitlines()[-1].split() for output in outputs]
            times_file.write(f"{name}: {min(float(report[0]) for report in reports):.2f} CPU-s\n")
            yield f"{name}: {' '.join(each for each in HEAVY_LIBRARIES if each in reports[0])}"


def main() -> None:
    sections = {
        "help": snapshot_help,
        "tools": snapshot_tools,
        "imports": snapshot_imports,
        "beams": snapshot_beams,
        "control": lambda: snapshot_control("drone", simulate_flights(0)),
        "startup": lambda: measure_startup(output_directory / "startup_times.txt"),
        "street": snapshot_street,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--sections", nargs="+", choices=sections, default=list(sections)[:-1])
    arguments = parser.parse_args()
    (output_directory := arguments.output_directory.resolve()).mkdir(parents=True, exist_ok=True)
    sys.path.insert(0, str(ROOT))
    for name in [name for name in os.environ if name.startswith("BORESIGHT_")]:
        del os.environ[name]
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        os.environ |= {"BORESIGHT_HOME": f"{directory}/home", "PYTHONPATH": str(ROOT)}
        os.environ |= {"COLUMNS": "100", "OMP_NUM_THREADS": "1"}
        for name in arguments.sections:
            started_s = time.process_time()
            text = "\n".join(sections[name]()).replace(directory, "WORKSPACE")
            (output_directory / f"{name}.txt").write_text(text + "\n")
            sys.stderr.write(f"{name}: {time.process_time() - started_s:.1f} CPU-s\n")


if __name__ == "__main__":
    main()
