"""Maps a table's headers to roles, and finds the numbered per-beam power columns."""

import re
import unicodedata
from collections.abc import Mapping, Sequence

from boresight.errors import BoresightError, find_closest

_HEIGHT = (
    "height|alt|altitude|agl|z|up|(height|alt|altitude)(agl|rel|relative|abovetakeoff|abovehome)"
    "|rel(ative|home)?(alt|altitude|height)"
)
_ALTITUDE = (
    "(height|alt|altitude|h)?(a?msl|asl|abovesealevel)|(a?msl|abs|absolute)(alt|altitude)|ele"
)
_TIME = (
    "timestamp|timestamputc|datetime|datetimeutc|time|timeutc|utc|utctime|t|ts|epoch|elapsed"
    "|gpstime|timegps|unixtime|timeunix|timeboot|localtime|timelocal|datetimelocal|reporttime"
)
STATION = "(station|bs|basestation|gnb|mast|site)1?|unit1"
STATION2 = "(station|bs|basestation|gnb|mast|site)2|unit3|neighbou?r"  # unit 2 is the user
_BEAM = "(|best|optimal|opt|true|gt|overall|tx)(beam|ssb|ssbbeam)(index|idx|id|no|number|label)?"
LEVEL = "(l1|ss|ssb|csi)?rsrp|(rx|beam)?(power|pwr)|rssi"
_BLOCKED = "blocked|blockage|isblocked"
_STATION_HEIGHT = "height|antennaheight|agl"
STATION2_PREFIX = "station2_"  # marks a role as the second station's
_USER = "|gps|drone|uav|ue|user|vehicle|unit2"

# Each role's regex for the output of `normalize_header`. An earlier alternative is preferred.
ROLES: Mapping[str, str] = {
    "index": "index|idx|row|rowid|absindex|(sample|report|step|scene)(id|index|idx)?",
    "flight": "(flight|seq|sequence|sortie|pass|run|trajectory|traj)(id|index|idx|no|number)?",
    "drone": "(drone|uav|vehicle|ue|user|aircraft)(id|index|idx|no|name)?|c?rnti|imsi",
    "cell": "pci|(cell|physcell|gnb)id",
    "rank": "(beam)?rank",
    "time": f"({_TIME})(s|sec|secs|seconds)?|seconds",
    "time_ms": f"({_TIME})(ms|millis|milliseconds?)",
    "time_us": f"({_TIME})(us|usec|microseconds?)",
    "clock": "(?!)",  # a coarser wall clock that anchors the time; selected by its values
    "date": "date|dateutc|utcdate",
    "lat": f"({_USER})(lat|latitude)(deg|degrees|e7)?",
    "lon": f"({_USER})(lon|lng|long|longitude)(deg|degrees|e7)?",
    "x": "(x|east|posx)m?|(lon|longitude|x)(norm|normalised|normalized|scaled)",
    "y": "(y|north|posy)m?|(lat|latitude|y)(norm|normalised|normalized|scaled)",
    "height_m": f"({_USER})({_HEIGHT})(m|metres|meters)",
    "height_ft": f"({_USER})({_HEIGHT})(ft|feet)",
    "height_mm": f"({_USER})({_HEIGHT})mm",
    "height": f"(|gps|drone|uav)({_HEIGHT})",
    "altitude_m": f"({_USER})({_ALTITUDE}|elevation)(m|metres|meters)",
    "altitude_ft": f"({_USER})({_ALTITUDE}|elevation)(ft|feet)",
    "altitude_mm": f"({_USER})({_ALTITUDE})mm",
    "altitude": f"(|gps|drone|uav)({_ALTITUDE})",
    "fix_type": "(gps)?fixtype",
    "station_lat": f"({STATION})(lat|latitude)(deg|degrees)?",
    "station_lon": f"({STATION})(lon|lng|long|longitude)(deg|degrees)?",
    "station_height_m": f"({STATION})({_STATION_HEIGHT})(m|metres|meters)",
    "station_height_ft": f"({STATION})({_STATION_HEIGHT})(ft|feet)",
    "station_altitude_m": f"({STATION})({_ALTITUDE}|alt|altitude)(m|metres|meters)",
    "station2_lat": f"({STATION2})(lat|latitude)(deg|degrees)?",
    "station2_lon": f"({STATION2})(lon|lng|long|longitude)(deg|degrees)?",
    "station2_height_m": f"({STATION2})({_STATION_HEIGHT})(m|metres|meters)",
    "station2_height_ft": f"({STATION2})({_STATION_HEIGHT})(ft|feet)",
    "station2_label": f"({STATION2})({_BEAM})|({_BEAM})({STATION2})",
    "station2_blocked": f"({STATION2})({_BLOCKED})|({_BLOCKED})({STATION2})",
    "true_x": "truexm",
    "true_y": "trueym",
    "true_z": "truezm",
    "label": f"(|{STATION})({_BEAM})|({_BEAM})({STATION})|label|cri|ssbri",
    "rsrp": f"({LEVEL}|(l1|ss)?si?nr)(dbm?|index|idx)?",
    "blocked": f"(|{STATION})({_BLOCKED})|({_BLOCKED})({STATION})",
    "camera": "unit1rgb\\d?|(camera|image|img|rgb|frame|photo)(path|file|filename)?",
    "lidar": "unit1lidar1?|lidar(path|file)?",
    "radar": "unit1radar1?|radar(path|file)?",
    "simulated": "simulated",
    "faults": "faults",
}
TIME_ROLES = ("time", "time_ms", "time_us")
# These roles map to a header prefix, which is followed by the beam number.
POWER_ROLES = ("power", "power_db", "station2_power", "station2_power_db")
_ANY_ROLE = re.compile("|".join(ROLES.values()))


def normalize_header(header: str) -> str:
    """Return `header` case-folded and without spacing or punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", header).casefold())


def is_known_header(header: str) -> bool:
    return bool(_ANY_ROLE.fullmatch(normalize_header(header)))


def find_column(name: str, headers: Sequence[str], source: str, option: str) -> str:
    """Return the header that matches `name`. option: the CLI option to suggest in the error."""
    if name in headers:
        return name
    if matches := [
        header for header in headers if normalize_header(header) == normalize_header(name)
    ]:
        return matches[0]
    message = f'{source} has no column "{name}".'
    if suggestion := find_closest(name, headers):
        message, fix = f'{message} Closest: "{suggestion}".', f"Pass {option}{suggestion}."
    else:
        fix = f"Pass {option}COLUMN with one of: {', '.join(headers[:20])}."
    raise BoresightError(
        "unknown_column", message, fix, "label" if "label" in option else "columns"
    )


def format_role_option(role: str) -> str:
    return "--label " if role == "label" else f"--column {role}="


def assign_roles(
    headers: Sequence[str], overrides: Mapping[str, str], source: str, defaults: Mapping[str, str]
) -> dict[str, str]:
    """Map roles to headers: by the user's `overrides`, then a model's `defaults`, then ROLES."""
    for role in overrides.keys() - ROLES.keys() - set(POWER_ROLES):
        raise BoresightError(
            "unknown_role",
            f'"{role}" is not a role that a column can have.',
            f"Use one of: {', '.join([*ROLES, *POWER_ROLES])}.",
            "columns",
        )
    roles = {
        role: find_column(name, headers, source, format_role_option(role))
        for role, name in overrides.items()
        if role in ROLES
    }
    unused = {
        normalize_header(header): header for header in headers if header not in roles.values()
    }
    assigned = {_strip_unit(role) for role in roles}
    roles |= {
        role: unused[normalize_header(name)]
        for role, name in defaults.items()
        if role in ROLES and normalize_header(name) in unused and _strip_unit(role) not in assigned
    }
    for role, header in roles.items():
        if role != "label" and header == roles.get("label"):
            raise BoresightError(
                "label_as_input",
                f'Column "{header}" cannot be both the label and the {role}.',
                "Name different columns for the two.",
                "label",
            )
    assigned = {_strip_unit(role) for role in roles}
    others = [
        header for header in headers if header not in roles.values() and is_known_header(header)
    ]
    for role, pattern in ROLES.items():
        if _strip_unit(role) in assigned:
            continue
        if matches := [
            header for header in others if re.fullmatch(pattern, normalize_header(header))
        ]:
            roles[role] = _select_header(role, matches, source)
    return roles


def _strip_unit(role: str) -> str:
    """Return the quantity of `role`, so that assigning height_ft excludes altitude_m."""
    return re.sub(r"_(m|mm|ft|ms|us)$", "", re.sub("^altitude", "height", role))


def _select_header(role: str, matches: list[str], source: str) -> str:
    if len(matches) > 1 and role in ("label", "lat", "lon"):
        raise BoresightError(
            "ambiguous_column",
            f"In {source}, any of {', '.join(matches)} could be the {role}.",
            f"Pass {format_role_option(role)}{matches[0]}, or another of them.",
            "label" if role == "label" else "columns",
        )
    if role == "rsrp":
        matches = [header for header in matches if "rsrp" in normalize_header(header)] or matches
    return min(matches, key=lambda header: (is_datum_ambiguous(header), normalize_header(header)))


def is_datum_ambiguous(header: str) -> bool:
    """Return whether `header` is a plain "altitude", which may be above ground or sea level."""
    name = normalize_header(header)
    return "alt" in name and not re.search("agl|rel|takeoff|home", name)


_POWER_PREFIX = "(beam|rx|l1|ss|ssb)?(pwrs?|powers?|rssi|rsrps?|p)(index|idx)?(beam|ssb|b)?"
_MIN_BARE_BEAM_COLUMNS = 16
_MIN_ARRAY_COUNT = 3  # two numbered groups of powers are two stations
_DIGIT_SEPARATOR = "no"
_NUMBERED = re.compile(r"(.*?)(dbm?)?(\d+)(dbm?)?")


def _normalize_numbered(header: str) -> str:
    """Normalise `header`, but keep pwr2_1 (station 2, beam 1) distinct from pwr_21."""
    name = normalize_header(re.sub(r"(?<=\d)[\W_]+(?=\d)", _DIGIT_SEPARATOR, header))
    name = re.sub(rf"^(?:beam|ssb)(\d+)({LEVEL})", r"\2\1", name)  # beam_3_rsrp is rsrp_3
    return re.sub(rf"^(?:array|panel)(\d)({LEVEL})", rf"\2\1{_DIGIT_SEPARATOR}", name)


def _find_array_columns(headers: Sequence[str]) -> tuple[dict[int, str], str] | None:
    """Number the columns of several arrays, such as pwr1_0 to pwr4_63, as one codebook."""
    pattern = re.compile(rf"(?:{STATION})?{_POWER_PREFIX}(?P<array>\d){_DIGIT_SEPARATOR}")
    columns, unit = {}, ""
    for header in headers:
        parts = _NUMBERED.fullmatch(_normalize_numbered(header))
        if parts and (match := pattern.fullmatch(parts[1])):
            columns[int(match["array"]), int(parts[3])] = header
            unit = parts[2] or parts[4] or unit
    arrays, beams = ({key[axis] for key in columns} for axis in (0, 1))
    if len(arrays) < _MIN_ARRAY_COUNT or len(columns) != len(arrays) * len(beams):
        return None
    return dict(enumerate(map(columns.__getitem__, sorted(columns)), min(*beams, 1))), unit


def find_power_columns(
    headers: Sequence[str], overrides: Mapping[str, str], source: str, station: str = ""
) -> tuple[dict[int, str], str]:
    """Return beam number to header, sorted, and "db" or "dbm" if headers or `overrides` say so.

    station: "" for the first station, or STATION2_PREFIX.
    """
    prefix = overrides.get(f"{station}power", overrides.get(f"{station}power_db"))
    if prefix is None and (arrays := _find_array_columns(headers)):
        return ({}, "") if station else arrays
    name, number = (STATION2, 2) if station else (f"|{STATION}", 1)
    default = f"({name}){_POWER_PREFIX}|{_POWER_PREFIX}({name}|{number}){_DIGIT_SEPARATOR}"
    pattern = default if prefix is None else re.escape(_normalize_numbered(f"{prefix}_1")[:-1])
    columns, unit = {}, "db" if f"{station}power_db" in overrides else ""
    for header in headers:
        parts = _NUMBERED.fullmatch(_normalize_numbered(header))
        if parts and any(re.fullmatch(pattern, parts[1] + end) for end in ("", parts[2] or "")):
            columns[int(parts[3])] = header
            unit = parts[2] or parts[4] or unit
    if not columns and prefix is None and not station:  # many beam_1, beam_2, ... are no labels
        matches = (re.fullmatch(r"(?:beam|ssb)(\d+)", normalize_header(name)) for name in headers)
        columns = {int(m[1]): name for m, name in zip(matches, headers, strict=True) if m}
        columns = columns if len(columns) >= _MIN_BARE_BEAM_COLUMNS else {}
    if len(columns) < 2 and prefix is None:
        return {}, ""
    if len(columns) < 2:
        raise make_missing_power_error(source, max(columns, default=0) + 1, station)
    return dict(sorted(columns.items())), unit


def make_missing_power_error(source: str, beam: int, station: str) -> BoresightError:
    return BoresightError(
        "missing_power_column",
        f"{source} has no power column for beam {beam}{' of station 2' * bool(station)}.",
        "Give one column for every beam, or name their prefix with "
        f"--column {station}power=PREFIX.",
        "columns",
    )
