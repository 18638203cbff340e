"""LiDAR preprocessing: voxel grid, ground removal, clustering and the bird's-eye view."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from boresight.data.sensors.neighbors import NOISE, NeighborGraph
from boresight.data.sensors.raw import Cloud
from boresight.radio.types import FloatArray, IntArray

_RANSAC_TRIALS = 64
_RANSAC_POINTS = 600
_MIN_GROUND_COSINE = np.cos(np.radians(15))
_VOXELS_PER_AXIS = 2**20  # three such indices fill one 64-bit key


class LidarSettings(NamedTuple):
    voxel_m: float = 0.25
    ground_m: float = 0.25  # points this near to the ground plane, or under it, are ground
    neighbours: int = 6
    outlier_deviations: float = 3.0
    cluster_radius_m: float = 0.75
    cluster_min_samples: int = 5
    smallest_cluster: int = 5


class SceneObject(NamedTuple):
    centre_m: FloatArray  # of its bounding box: x, y and height over the ground
    size_m: FloatArray


@dataclass(frozen=True)
class Scene:
    points: Cloud  # x, y, height over the ground, and intensity
    cluster: IntArray  # each point's zero-based cluster index

    def objects(self) -> list[SceneObject]:
        """Return the clusters' bounding boxes, nearest to the origin first."""
        parts = (self.points[self.cluster == label, :3] for label in np.unique(self.cluster))
        boxes = [
            SceneObject((part.max(axis=0) + part.min(axis=0)) / 2, np.ptp(part, axis=0))
            for part in parts
        ]
        return sorted(boxes, key=lambda box: float(np.hypot(*box.centre_m[:2])))


def find_objects(cloud: Cloud, settings: LidarSettings | None = None) -> Scene:
    """Apply a voxel grid, ground removal, outlier removal and DBSCAN, deterministically."""
    settings = settings or LidarSettings()
    points = remove_ground(downsample_voxels(cloud, settings.voxel_m), settings.ground_m)
    graph = NeighborGraph(points[:, :3], settings.cluster_radius_m)
    inliers = graph.find_inliers(settings.neighbours, settings.outlier_deviations)
    return build_scene(points, graph.find_clusters(settings.cluster_min_samples, inliers), settings)


def build_scene(points: Cloud, label: IntArray, settings: LidarSettings) -> Scene:
    """Return the Scene of the labelled points, without noise and small clusters."""
    mask = (label != NOISE) & (np.bincount(label + 1)[label + 1] >= settings.smallest_cluster)
    return Scene(points[mask], np.unique(label[mask], return_inverse=True)[1])


def downsample_voxels(cloud: Cloud, voxel_m: float) -> Cloud:
    """Return the mean of the points in each voxel, ordered by x, y and z."""
    _, voxel, counts = np.unique(
        compute_voxel_keys(cloud, voxel_m), return_inverse=True, return_counts=True
    )
    return np.stack([np.bincount(voxel, column) / counts for column in cloud.T], 1, dtype="f4")


def compute_voxel_keys(cloud: Cloud, voxel_m: float) -> IntArray:
    """Return an integer key of each point's voxel, which sorts by x, y and z."""
    x, y, z = (np.floor(axis / voxel_m).astype(np.int64) for axis in cloud.T[:3])
    return np.asarray((x * _VOXELS_PER_AXIS + y) * _VOXELS_PER_AXIS + z)


def remove_ground(points: Cloud, tolerance_m: float) -> Cloud:
    """Return the points above the ground plane, with z relative to it; all if there is none."""
    if (plane := fit_ground_plane(points[:, :3], tolerance_m)) is None:
        return points
    points = points.copy()
    points[:, 2] -= points[:, 0] * plane[0] + points[:, 1] * plane[1] + plane[2]
    return points.compress(points[:, 2] > tolerance_m, axis=0)


def fit_ground_plane(xyz: FloatArray, tolerance_m: float) -> FloatArray | None:
    """Fit z = a x + b y + c by RANSAC and return (a, b, c), or None if no plane is level.

    All trials are scored in one matrix product. Points below a plane lower its score; otherwise
    the roof of a nearby bus could be selected as the ground.
    """
    if len(xyz) < 3 or 0 < xyz[:, 2].min() == xyz[:, 2].max():  # a planar scan has no ground
        return None
    rng = np.random.default_rng(0)
    sample = xyz[rng.integers(len(xyz), size=_RANSAC_POINTS)]
    lower = sample[np.argsort(sample[:, 2])[: _RANSAC_POINTS // 2]]
    indices = rng.random((3, _RANSAC_TRIALS)) * np.linspace(0.1, 1, _RANSAC_TRIALS) * len(lower)
    first, second, third = lower[indices.astype(int)]
    normal = np.cross(second - first, third - first)
    is_level = np.abs(normal[:, 2]) > _MIN_GROUND_COSINE * np.linalg.norm(normal, axis=1)
    if not is_level.any():
        return None
    unit_z_normal = normal[is_level] / normal[is_level, 2:]
    height = unit_z_normal @ sample.T - (unit_z_normal * first[is_level]).sum(axis=1, keepdims=True)
    inlier_score = np.maximum(1 - (height / tolerance_m) ** 2, 0)
    best = (inlier_score.sum(axis=1) - (height < -tolerance_m).sum(axis=1)).argmax()
    ground = sample[np.abs(height[best]) < tolerance_m / 2].astype(float)
    design = np.column_stack([ground[:, :2], np.ones(len(ground))])
    return np.asarray(np.linalg.lstsq(design, ground[:, 2])[0])


Extent = tuple[float, float, float, float]  # min x, max x, min y, max y [m]
PAPER_EXTENT_M: Extent = (-50.0, 50.0, -50.0, 50.0)
BIRDS_EYE_FEATURES = ("greatest height", "log density", "height variance")
_MIN_Z_M, _MAX_Z_M = -2.5, 15.0
_MAX_CELL_POINTS = 64
_MAX_VARIANCE_M2 = (_MAX_Z_M - _MIN_Z_M) ** 2 / 4


def birds_eye(
    scene: Scene, size: tuple[int, int] = (400, 400), extent_m: Extent = PAPER_EXTENT_M
) -> FloatArray:
    """Return BIRDS_EYE_FEATURES, (3, cells along x, cells along y), float32; 0 in empty cells.

    The scales are fixed rather than per frame, so values are comparable across frames.
    """
    height = scene.points[:, 2]
    fraction = _normalize_to_extent(scene.points, extent_m)
    inside = ((fraction >= 0) & (fraction < 1)).all(axis=1) & (height >= _MIN_Z_M)
    inside &= height <= _MAX_Z_M
    height = height[inside].astype(float)
    flat = np.ravel_multi_index(tuple((fraction[inside] * size).astype(int).T), size, mode="clip")
    cells, inverse, count = np.unique(flat, return_inverse=True, return_counts=True)
    top = np.full(len(cells), _MIN_Z_M)
    np.maximum.at(top, inverse, height)
    mean, mean_square = (np.bincount(inverse, height**power) / count for power in (1, 2))
    view = np.zeros((3, size[0] * size[1]), np.float32)
    view[0, cells] = (top - _MIN_Z_M) / (_MAX_Z_M - _MIN_Z_M)
    view[1, cells] = np.log1p(count) / np.log1p(_MAX_CELL_POINTS)
    view[2, cells] = np.log1p(np.maximum(mean_square - mean**2, 0)) / np.log1p(_MAX_VARIANCE_M2)
    return view.reshape(3, *size)


def _normalize_to_extent(points: FloatArray, extent_m: Extent) -> FloatArray:
    low, high = np.reshape(extent_m, (2, 2)).T
    return np.asarray((points[:, :2] - low) / (high - low))
