"""Parses a table's positions: coordinates, heights with their unit and datum, and stations."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from boresight.data.concatenation import MAX_STATION_SPREAD_M
from boresight.data.readers.cells import LENGTHS_M, Cells
from boresight.data.readers.columns import is_datum_ambiguous, normalize_header
from boresight.data.recording import Assumption
from boresight.radio.geometry import METRES_PER_FOOT, Origin
from boresight.radio.types import BoolArray, FloatArray

_UNITS_M = {"_m": 1.0, "_ft": METRES_PER_FOOT, "_mm": 1e-3, "": 1.0}
# A height is above the station's ground or the take-off point, and an altitude above sea level.
_HEIGHT_UNITS_M = {
    datum + suffix: unit_m
    for datum in ("height", "altitude")
    for suffix, unit_m in _UNITS_M.items()
}
POSITION_ROLES = ("lat", "lon", "x", "y", *_HEIGHT_UNITS_M)
_MAX_SCALED_COORDINATE = 4.0  # no land lies this near to 0 degrees north, 0 degrees east
_INTEGER_DEGREE_SCALE = 1e7  # of MAVLink, PX4 and u-blox
# Headers of PX4's and MAVLink's messages, whose units are fixed: m, or mm with integer degrees.
_AUTOPILOT_HEADERS = {
    *("altellipsoid", "eph", "relativealt", "relhomealt", "satellitesused", "satellitesvisible"),
    *("timebootms", "timestampsample", "timeutcusec"),
}
_CEILING_M = 150.0  # drones fly under 120 m, with a margin for terrain and error
_MAX_TAKEOFF_HEIGHT_M = 20.0
_MAX_CLIMB_M = 3.0  # within the rolling median
_MAX_RESOLUTION_M = 5.0
_METRES_PER_DEGREE = 111_000
_MIN_CHECKED_ROWS = 20
_MIN_HEADING_BASELINE_M = 1.0


@dataclass
class PositionColumns:
    roles: dict[str, str]  # all roles, with the position's as resolved from the values
    position_m: FloatArray | None = None
    origin: Origin | None = None
    is_station_origin: bool = False  # whether the origin is the station
    ground_altitude_m: float | None = None
    assumed: set[Assumption] = field(default_factory=set)
    units: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def find_height_role(roles: Mapping[str, str]) -> tuple[str, float] | None:
    """Return the role that gives the height and its unit in metres, or None.

    A header that names the ground as its datum is preferred to an altitude.
    """
    return min(
        (item for item in _HEIGHT_UNITS_M.items() if item[0] in roles),
        key=lambda item: item[0].startswith("altitude") or is_datum_ambiguous(roles[item[0]]),
        default=None,
    )


def read_positions(
    cells: Cells, roles: Mapping[str, str], fixed_roles: Collection[str], is_part: bool
) -> PositionColumns:
    """fixed_roles: those that the user or a stored model assigned, which are not reinterpreted.

    is_part: whether another file may hold the positions that belong to this one's station.
    """
    result = PositionColumns(roles := _remap_scaled_axes(cells, roles))
    if "station_altitude_m" in roles:
        altitude_m = cells.parse_numbers(roles["station_altitude_m"])
        if np.isfinite(altitude_m).any():
            antenna_height_m = read_station_height_m(cells, roles, "station_")
            result.ground_altitude_m = float(np.nanmedian(altitude_m)) - antenna_height_m
    if {"lat", "lon"} <= roles.keys():
        lat, lon = _read_fixes(cells, roles, result)
        if np.isnan(lat).all():
            result.problems.append("No row has a GPS fix.")
            return result
        horizontal = _convert_fixes(cells, lat, lon, result)
    elif {"x", "y"} <= roles.keys():
        horizontal = np.stack([cells.parse_numbers(roles[axis]) for axis in "xy"], axis=1)
        result.units["position"] = "local or scaled coordinates, as given"
    else:
        if partial := roles.keys() & {"lat", "lon", "x", "y"}:
            result.problems.append(
                f'Column "{roles[min(partial)]}" is only half of a position. '
                "Name both halves with --column lat=COLUMN --column lon=COLUMN."
            )
        if is_part:
            result.origin = read_station_origin(cells, roles, "station_", result.problems)
            result.is_station_origin = result.origin is not None
        return result
    has_fix = np.isfinite(horizontal[:, 0])
    height_m = _read_heights_m(cells, has_fix, fixed_roles, result)
    result.position_m = np.column_stack([horizontal, height_m])
    return result


def _remap_scaled_axes(cells: Cells, roles: Mapping[str, str]) -> dict[str, str]:
    """Return the roles, with "lat" and "lon" as y and x if they are scaled and not degrees."""
    if {"lat", "lon"} <= roles.keys() and "station_lat" not in roles:
        magnitudes = np.abs(
            np.nan_to_num([cells.parse_numbers(roles[role]) for role in ("lat", "lon")])
        )
        if 0 < magnitudes.max() <= _MAX_SCALED_COORDINATE:
            axes = {"x": roles["lon"], "y": roles["lat"]}
            return {role: roles[role] for role in roles if role not in ("lat", "lon")} | axes
    return dict(roles)


def _is_autopilot_log(cells: Cells) -> bool:
    return not _AUTOPILOT_HEADERS.isdisjoint(map(normalize_header, cells.sheet.columns))


def _get_degree_scale(cells: Cells, lat_header: str, lon_header: str) -> float:
    """Return 1, or 1e7 for integers that are too large for millionths or are known to use it."""
    values = np.abs(np.nan_to_num([cells.parse_numbers(name) for name in (lat_header, lon_header)]))
    if (values % 1).any() or values.max() <= 360:
        return 1.0
    is_stated = _is_autopilot_log(cells) or normalize_header(lat_header).endswith("e7")
    is_evident = values[0].max() > 90e6 or values[1].max() > 180e6
    return _INTEGER_DEGREE_SCALE if is_stated or is_evident else 1.0


def _read_lat_lon(cells: Cells, lat_header: str, lon_header: str) -> tuple[FloatArray, FloatArray]:
    scale = _get_degree_scale(cells, lat_header, lon_header)
    lat, lon = cells.parse_numbers(lat_header) / scale, cells.parse_numbers(lon_header) / scale
    fix = "Give decimal degrees, or pass --column x=COLUMN --column y=COLUMN for other units."
    cells.reject_cells(lat_header, np.abs(lat) > 90, "a latitude", fix)
    cells.reject_cells(lon_header, np.abs(lon) > 360, "a longitude", fix)
    no_fix = np.isnan(lat + lon) | ((lat == 0) & (lon == 0))  # receivers log 0, 0 without a fix
    return np.where(no_fix, np.nan, lat), np.where(no_fix, np.nan, lon)


def _read_fixes(
    cells: Cells, roles: Mapping[str, str], result: PositionColumns
) -> tuple[FloatArray, FloatArray]:
    """Return the user's latitude and longitude [deg]; NaN without a fix."""
    lat, lon = _read_lat_lon(cells, roles["lat"], roles["lon"])
    is_integer = _get_degree_scale(cells, roles["lat"], roles["lon"]) > 1
    result.units["position"] = "degrees x 1e7" if is_integer else "degrees"
    if "fix_type" in roles and _is_autopilot_log(cells) and cells.is_numeric(roles["fix_type"]):
        no_fix = cells.parse_numbers(roles["fix_type"]) < 2
        lat, lon = np.where(no_fix, np.nan, lat), np.where(no_fix, np.nan, lon)
    degrees = np.concatenate([lat, lon])[np.isfinite(np.concatenate([lat, lon]))]
    for decimals in range(7) if len(degrees) >= 2 * _MIN_CHECKED_ROWS else ():
        resolution_m = _METRES_PER_DEGREE / 10**decimals
        if resolution_m > _MAX_RESOLUTION_M and np.allclose(
            degrees, degrees.round(decimals), 0, 1e-9
        ):
            result.problems.append(
                f'Columns "{roles["lat"]}" and "{roles["lon"]}" have {decimals} decimals, '
                f"a grid of {resolution_m:,.0f} m, which is too coarse to select a beam. "
                "Export them with 6 or more."
            )
            break
    return lat, lon


def _convert_fixes(
    cells: Cells, lat: FloatArray, lon: FloatArray, result: PositionColumns
) -> FloatArray:
    """Return horizontal positions [m] from the station, or from the median fix without one."""
    roles, problems = result.roles, list[str]()
    station = read_station_origin(cells, roles, "station_", problems)
    if station and problems:
        station_m = station.to_local(
            *_read_lat_lon(cells, roles["station_lat"], roles["station_lon"])
        )
        if len(np.unique(station_m[np.isfinite(station_m)].round())) > 2 * _MIN_CHECKED_ROWS:
            result.units["position"] = "degrees, from a moving station"
            result.problems.append(
                "The station moves, so positions are metres ahead (x) and left (y) of it, along "
                "its course. Live fixes must be given in that frame."
            )
            return _convert_to_vehicle_frame(station.to_local(lat, lon), station_m)
    result.problems += problems
    result.is_station_origin = station is not None
    result.origin = station or Origin(float(np.nanmedian(lat)), float(np.nanmedian(lon)))
    return result.origin.to_local(lat, lon)


def _convert_to_vehicle_frame(user_m: FloatArray, station_m: FloatArray) -> FloatArray:
    """Rotate the user's offset by the station's course, which is kept while the station stops."""
    user, station = (points @ np.array([1, 1j]) for points in (user_m, station_m))
    steps = np.diff(station, prepend=station[:1])
    steps = np.where(np.abs(steps) <= MAX_STATION_SPREAD_M, steps, 0)  # a jump is a new sequence
    course = np.convolve(steps, np.ones(5))[: len(steps)]
    heading = pd.Series(np.angle(course)).where(np.abs(course) > _MIN_HEADING_BASELINE_M)
    offset = (user - station) * np.exp(-1j * heading.ffill().bfill().fillna(0).to_numpy())
    return np.column_stack([offset.real, offset.imag])


def read_station_origin(
    cells: Cells, roles: Mapping[str, str], prefix: str, problems: list[str]
) -> Origin | None:
    """Return the median latitude and longitude of the station whose roles begin with `prefix`."""
    if not {f"{prefix}lat", f"{prefix}lon"} <= roles.keys():
        return None
    lat, lon = _read_lat_lon(cells, roles[f"{prefix}lat"], roles[f"{prefix}lon"])
    if np.isnan(lat).all():
        return None
    station = Origin(float(np.nanmedian(lat)), float(np.nanmedian(lon)))
    spread_m = np.nanmax(np.linalg.norm(station.to_local(lat, lon), axis=1))
    if spread_m > MAX_STATION_SPREAD_M:
        problems.append(
            f"The station's position in {roles[f'{prefix}lat']} varies by {spread_m:.0f} m. "
            "A model serves one fixed station, so split the data by site."
        )
    return station


def read_station_height_m(cells: Cells, roles: Mapping[str, str], station: str) -> float:
    for role, unit_m in ((f"{station}height_m", 1.0), (f"{station}height_ft", METRES_PER_FOOT)):
        if role in roles and np.isfinite(heights := cells.parse_numbers(roles[role])).any():
            unit = cells.units.get(roles[role], "")
            return float(np.nanmedian(heights)) * LENGTHS_M.get(unit, unit_m)
    return 0.0


def _read_heights_m(
    cells: Cells, has_fix: BoolArray, fixed_roles: Collection[str], result: PositionColumns
) -> FloatArray:
    """Return heights above the ground, and leave only the resolved role in `result.roles`."""
    station_ground_m, result.ground_altitude_m = result.ground_altitude_m, None
    if (selected := find_height_role(result.roles)) is None:
        return np.zeros(len(has_fix))
    role, header = selected[0], result.roles[selected[0]]
    result.roles = {key: name for key, name in result.roles.items() if key not in _HEIGHT_UNITS_M}
    values = cells.parse_numbers(header)
    if np.isnan(values[has_fix]).all():
        result.problems.append(f'Column "{header}" holds no heights, so they count as 0.')
        return np.zeros(len(values))
    datum, _, unit = role.partition("_")
    if header in cells.units:
        unit = "m" if LENGTHS_M[cells.units[header]] == 1 else "ft"
    elif not unit and (result.units["position"] == "degrees x 1e7" or _is_autopilot_log(cells)):
        is_integer = result.units["position"] == "degrees x 1e7" and not (values % 1 > 0).any()
        unit = "mm" if is_integer else "m"
    height_m = values * _UNITS_M.get(f"_{unit}", 1.0)
    # The rolling median ignores isolated wrong readings.
    smoothed_m = pd.Series(height_m[has_fix]).dropna().rolling(5, 1, center=True).median()
    lowest_m = float(height_m[has_fix & (height_m > smoothed_m.min() - _MAX_CLIMB_M)].min())
    highest_m = float(smoothed_m.max())
    is_geodetic = result.units["position"].startswith("degrees")
    if datum == "height" and is_geodetic and role not in fixed_roles:
        if not is_datum_ambiguous(header):
            datum = "altitude" if lowest_m > 2 * _CEILING_M else datum
        elif lowest_m > _CEILING_M or _is_autopilot_log(cells) or station_ground_m is not None:
            datum = "altitude"
        elif lowest_m > _MAX_TAKEOFF_HEIGHT_M:
            result.problems.append(
                f'Column "{header}" was read as a height above the ground, yet it is never under '
                f"{lowest_m:.0f} m. If it is above sea level, pass "
                f"--column altitude_{unit or 'm'}={header}."
            )
    result.roles[f"{datum}_{unit}" if unit else datum] = header
    result.units["height"] = (unit or "m") + " above sea level" * (datum == "altitude")
    if not unit and is_geodetic and (datum == "altitude" or highest_m > _CEILING_M):
        result.assumed.add("height_unit")
        result.problems.append(
            f'Column "{header}" names no unit, and may be in metres or feet. Training needs '
            f"--column {datum}_m={header} or --column {datum}_ft={header}."
        )
    elif not unit and is_geodetic:
        result.problems.append(
            f'Column "{header}" names no unit and was read as metres. '
            f"For feet, pass --column height_ft={header}."
        )
    if datum == "height":
        return height_m
    result.ground_altitude_m = lowest_m if station_ground_m is None else station_ground_m
    if station_ground_m is None:
        result.problems.append(
            f'Column "{header}" is above sea level, so heights count from its lowest value, '
            f"{lowest_m:,.1f} m, as the take-off point."
        )
    return height_m - result.ground_altitude_m
