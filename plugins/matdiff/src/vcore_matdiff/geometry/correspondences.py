"""Which places of different views show the same point of the surface."""

import itertools

import numpy as np

from vcore_matdiff.geometry.mesh import Array
from vcore_matdiff.geometry.rays import pixel_centres
from vcore_matdiff.geometry.views import Views


def token_matches(views: Views, side: int) -> Array:
    """For tokens of `side` pixels, int32 [views, rows, columns, views]: each one's number in each view, or -1.

    Tokens are numbered row by row within a view. One stands for the point in its most central pixel that has any.
    """
    count, across = len(views), views.size // side

    def by_token(maps: Array) -> Array:
        return (
            maps.reshape(count, across, side, across, side, -1).swapaxes(2, 3).reshape(-1, side * side, maps.shape[-1])
        )

    covered = by_token(views.covered[..., None])[..., 0]
    central = np.where(covered, np.linalg.norm(pixel_centres(side) - 0.5, axis=1), np.inf).argmin(1)
    tokens = np.flatnonzero(covered.any(1))
    points = by_token(views.positions)[tokens, central[tokens]]
    matches = np.full((len(covered), count), -1, np.int32)
    for view in range(count):
        xy, seen = views.project(points, view)
        x, y = (xy[seen] // side).astype(np.int32).T
        matches[tokens[seen], view] = y * across + x
    return matches.reshape(count, across, across, count)


def pixel_pairs(views: Views) -> Array:
    """[2, pairs] of numbers among all the views' pixels."""
    pairs, area = [np.zeros((2, 0), np.int64)], views.size**2
    for first, second in itertools.permutations(range(len(views)), 2):
        points = views.positions[first][views.covered[first]]
        xy, seen = views.project(points, second)
        x, y = xy.astype(np.int64).T
        both = np.stack([first * area + np.flatnonzero(views.covered[first]), second * area + y * views.size + x])
        pairs.append(both[:, seen & views.shows(points, second, x, y)])
    return np.concatenate(pairs, 1)


def correspondence_psnr(maps: Array, pairs: Array) -> float:
    """Of [views, size, size, channels] from 0 to 1, which is as from -1 to 1 with a range of 2. At most 100 dB."""
    first, second = maps.reshape(-1, maps.shape[-1])[pairs]
    return float(-10 * np.log10(max(np.square(first - second).mean(), 1e-10)))
