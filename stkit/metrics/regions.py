"""Labelled spots as areas: their outlines, distances from their borders, and surfaces through a stack."""

import numpy as np
import shapely
from scipy.spatial import Delaunay

from stkit._core import points
from stkit.errors import InputError

_CORNERS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
_FRAME = -2  # the label of four far points, which close every Voronoi cell
_VOXELS = 500_000  # of the volume that a surface is drawn through


def outlines(xy: np.ndarray, labels: np.ndarray) -> dict[int, shapely.Geometry]:
    """The area of each label, numbered from 0: its spots' Voronoi cells, cut to the tissue's alpha shape.

    Spots labelled -1 are tissue of no label. Holes and the gaps between pieces belong to no area.
    """
    if not np.ptp(xy, axis=0).any():
        raise InputError("All spots of a slice lie at one position, so they cover no area.")
    origin, pitch = xy.mean(axis=0), points.pitch(xy)
    jitter = np.random.default_rng(0).normal(0, 1e-4 * pitch, xy.shape)  # grids have no unique triangulation
    spots = xy - origin + jitter
    mesh = Delaunay(np.vstack([spots, _CORNERS * 4 * np.abs(spots).max()]))
    centres, radii = _circumcircles(mesh)
    tissue = _alpha_shape(mesh, radii, pitch)

    vertex_labels = np.append(np.asarray(labels, int), [_FRAME] * 4)
    triangles, across, ends = _edges(mesh)
    is_border = (triangles < across) & (vertex_labels[ends[:, 0]] != vertex_labels[ends[:, 1]])
    ridges = np.column_stack([triangles[is_border], across[is_border]])
    faces = _faces(centres[ridges])
    inner_points = shapely.get_coordinates(shapely.point_on_surface(faces))
    face_labels = vertex_labels[points.nearest(spots, inner_points)[1][:, 0]]

    areas = {}
    for label in np.unique(face_labels[face_labels >= 0]):
        area = shapely.multipolygons(faces[face_labels == label]).intersection(tissue)
        areas[int(label)] = shapely.transform(area, lambda corners: corners + origin)
    return areas


def _circumcircles(mesh: Delaunay) -> tuple[np.ndarray, np.ndarray]:
    """The centre and radius of the circle through each triangle's corners."""
    first, second, third = (mesh.points @ [1, 1j])[mesh.simplices.T]
    a, b = second - first, third - first
    offsets = a * b * (a - b).conj() / (2j * (a.conj() * b).imag)
    centres = first + offsets
    return np.column_stack([centres.real, centres.imag]), np.abs(offsets)


def _edges(mesh: Delaunay) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each side of each triangle: that triangle, the one across the side, and the side's two ends."""
    triangles = np.repeat(np.arange(len(mesh.simplices)), 3)
    return triangles, mesh.neighbors.ravel(), mesh.simplices[:, [[1, 2], [2, 0], [0, 1]]].reshape(-1, 2)


def _faces(segments: np.ndarray) -> np.ndarray:
    """The polygons that segments enclose, where they meet only at their ends."""
    return shapely.get_parts(shapely.polygonize(shapely.linestrings(segments)))


def _alpha_shape(mesh: Delaunay, radii: np.ndarray, pitch: float) -> shapely.Geometry:
    """The tissue: triangles with no wide empty circle, and a rim for the outermost spots' own share."""
    spots, corners = mesh.points[:-4], mesh.points[mesh.simplices]
    between_spots = (mesh.simplices < len(spots)).all(axis=1)
    solid = between_spots & (radii < 1.3 * pitch)  # bridges one missing spot of a grid
    if not points.is_grid(spots):  # cells leave chance gaps, which are wider where they are sparse
        doubtful = np.flatnonzero(between_spots & ~solid & (radii < 6 * pitch))
        reach = points.nearest(spots, corners[doubtful].reshape(-1, 2), 17)[0][:, -1]
        solid[doubtful] = radii[doubtful] < np.median(reach.reshape(-1, 3), axis=1)
    if not solid.any():
        return shapely.multipoints(spots).buffer(pitch / 2)

    triangles, across, ends = _edges(mesh)
    on_rim = solid[triangles] & ~solid[across]
    rim = mesh.points[ends[on_rim]]
    faces = _faces(rim)
    within_rim = shapely.STRtree(shapely.points(corners[triangles[on_rim]].mean(axis=1)))
    pieces = faces[np.unique(within_rim.query(faces, "contains")[0])]
    strays = np.bincount(mesh.simplices[solid].ravel(), minlength=len(spots)) == 0

    # Pick's theorem: the triangles fall short by half a spot's area for each spot on the rim.
    spot_area = 2 * shapely.area(pieces).sum() / solid.sum()
    margin = spot_area / 2 / np.linalg.norm(rim[:, 0] - rim[:, 1], axis=1).mean()
    return shapely.union_all(shapely.buffer([*pieces, *shapely.points(spots[strays])], margin, quad_segs=3))


def _outline_distance(area: shapely.Geometry, xy: np.ndarray, step: float) -> np.ndarray:
    """Distances to the outline of `area`, sampled every `step`."""
    outline = shapely.get_coordinates(shapely.segmentize(area.boundary, step))
    return points.nearest(outline, xy)[0][:, 0]


def border_distance(xy: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """Each spot's distance to the tissue on the other side of a border; negative `inside`.

    The edge of the tissue is no border, so the result is NaN if all spots lie on one side.
    """
    if inside.all() or not inside.any():
        return np.full(len(xy), np.nan)
    areas, step, distances = outlines(xy, inside), points.pitch(xy) / 4, np.empty(len(xy))
    distances[inside] = -_outline_distance(areas[0], xy[inside], step)
    distances[~inside] = _outline_distance(areas[1], xy[~inside], step)
    return distances


def slab_thickness(z: np.ndarray) -> np.ndarray:
    """How much depth each slice stands for: halfway to its neighbours, and as far again at either end.

    Slices at one height are pieces of one slab. With a single height, or an unknown one, all are NaN.
    """
    levels, level = np.unique(z, return_inverse=True)
    if len(levels) < 2 or not np.isfinite(levels).all():
        return np.full(len(z), np.nan)
    return np.gradient(levels)[level]


def surface(xyz: np.ndarray, inside: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Vertices and outward triangles of a closed mesh around the spots `inside`, among all of one stack.

    Signed distances to each slice's outline are interpolated along z (Raya and Udupa 1990), and marching
    cubes finds their zero level. Like a slab, the mesh ends halfway to the first slice without the domain.
    """
    from scipy.ndimage import distance_transform_edt
    from skimage.measure import marching_cubes

    xyz, inside = np.asarray(xyz, float), np.asarray(inside, bool)
    levels, level = np.unique(xyz[:, 2], return_inverse=True)
    if len(levels) < 2 or not inside.any():
        raise InputError("A surface needs slices at two heights or more, and a spot inside it.")
    areas = {
        number: outlines(xyz[level == number, :2], inside[level == number] - 1)[0]
        for number in np.unique(level[inside])
    }
    low, high = shapely.total_bounds(list(areas.values())).reshape(2, 2)
    finest = points.pitch(xyz[level == min(areas), :2]) / 2
    voxel = max(finest, np.sqrt(np.prod(high - low) * len(levels) / _VOXELS))
    low, high = low - 2 * voxel, high + 2 * voxel
    grid = np.meshgrid(np.arange(low[0], high[0], voxel), np.arange(low[1], high[1], voxel), indexing="ij")

    depths = {}  # by plane of the volume, which has an empty one at each end; positive inside
    for number, area in areas.items():
        covered = shapely.contains_xy(area, *grid)
        if covered.any():
            inward, outward = distance_transform_edt(covered), distance_transform_edt(~covered)
            depths[number + 1] = np.where(covered, inward - 0.5, 0.5 - outward)
    if not depths:
        raise InputError("These spots are too scattered to enclose in a surface.")
    volume = np.empty((*grid[0].shape, len(levels) + 2))
    for plane in range(volume.shape[2]):
        nearest_drawn = min(depths, key=lambda drawn: abs(drawn - plane))
        volume[..., plane] = depths.get(plane, -np.abs(depths[nearest_drawn]))

    vertices, faces = marching_cubes(volume, 0, gradient_direction="ascent")[:2]
    heights = np.pad(levels, 1, mode="reflect", reflect_type="odd")
    z = np.interp(vertices[:, 2], np.arange(len(heights)), heights)
    return np.column_stack([low + voxel * vertices[:, :2], z]), faces
