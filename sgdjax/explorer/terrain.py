"""Surveys a landscape: its values on the map, the starts of races, and its minimum."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import ndimage, optimize

from sgdjax.landscapes import Landscape

_MAP_SAMPLES = 161
#: The search for the minimum starts from this many of the map's lowest dips.
_DIPS = 8
#: It goes at most this many windows from the map's centre.
_SEARCH_REACH = 1e6
#: The loss scale ends this many rounding errors above the minimum.
_ROUNDING_ERRORS = 32


class Terrain:
    """A landscape, surveyed. A *place* runs from (0, 0) at the map's bottom left to (1, 1).

    Attributes:
        loss: The function, on an array of points of any shape.
        values: The function on a fine mesh over the window, with y along the rows.
        start: The place on which the page opens.
        starts: A lattice of points that passes through `start`, row by row from the bottom left.
        minimum: The place of the lowest minimum known. None if the function just keeps falling.
        lowest: The loss there, or else the lowest on the map.
    """

    def __init__(self, name: str, landscape: Landscape, grid: int) -> None:
        self.corner, far_corner = np.transpose(landscape.window)
        self.extent = far_corner - self.corner
        self.loss = jax.jit(jnp.vectorize(landscape.fn, signature="(2)->()"))

        mesh = _mesh(np.linspace(0, 1, _MAP_SAMPLES))
        values = np.asarray(self.loss(self.point(mesh)))
        self._precision = float(jnp.finfo(np.result_type(values, np.float32)).eps)
        self.values = np.ma.masked_invalid(values.astype(float))
        if not (self.values.count() and self.values.max() > self.values.min()):
            raise ValueError(
                f"{name!r} is constant or not finite all over the window {landscape.window}, "
                "so there is nothing to draw. Give another window."
            )

        self.start = self._usable_start(self.place(landscape.init), mesh)
        first = self.start - np.minimum(np.floor(self.start * grid), grid - 1) / grid
        self.starts = self.point(first + _mesh(np.arange(grid) / grid)).reshape(-1, 2)

        self.minimum: np.ndarray | None = None
        if landscape.minima:
            self.minimum = self.place(landscape.minima[0])
            self.lowest = self._loss_at(self.minimum)
            return
        heights = self.values.filled(np.inf)
        is_dip = (heights == ndimage.minimum_filter(heights, 3)) & np.isfinite(heights)
        dips = mesh[is_dip][np.argsort(heights[is_dip])[:_DIPS]]
        self.lowest = self._loss_at(dips[0])
        for dip in dips:
            self.seek_minimum(dip)

    @property
    def baseline(self) -> float:
        """What losses are measured from: the minimum's, or else 0."""
        return 0.0 if self.minimum is None else self.lowest

    def point(self, place: np.ndarray) -> np.ndarray:
        """The function's own coordinates for a place."""
        return self.corner + self.extent * place

    def place(self, point: jax.typing.ArrayLike | tuple[float, float]) -> np.ndarray:
        """Undoes `point`."""
        return (np.asarray(point) - self.corner) / self.extent

    def seek_minimum(self, place: np.ndarray) -> None:
        """Descends from `place`, on or off the map, and keeps the minimum if it is the lowest."""
        found = self._descend(place)
        # Rounding or the bounds may halt a descent that would go on, so look twice as far out.
        is_off_map = np.abs(found.x - 0.5).max() > 0.5
        keeps_falling = is_off_map and self.loss(self.point(2 * found.x - 0.5)) <= found.fun
        slack = self._rounding(self.lowest) * (1 if self.minimum is None else -1)
        if found.success and found.fun <= self.lowest + slack and not keeps_falling:
            self.minimum, self.lowest = found.x, min(float(found.fun), self.lowest)

    def resolution(self, decades: int) -> int:
        """The power of ten under which a loss is not told from the baseline.

        It is about `decades` under the map's low ground, if rounding allows. The high ground is no
        guide, as an exponential's can be far higher than anywhere that the runs go.
        """
        gaps = np.abs(self.values.compressed() - self.baseline)
        low_ground = np.quantile(gaps[gaps > 0], 0.1)
        least = max(low_ground / 10 ** (decades + 0.5), self._rounding(self.baseline))
        return int(np.ceil(np.log10(least)))

    def _rounding(self, loss: float) -> float:
        return _ROUNDING_ERRORS * self._precision * abs(loss)

    def _loss_at(self, place: np.ndarray) -> float:
        value = float(self.loss(self.point(place)))
        return value if np.isfinite(value) else np.inf

    def _descend(self, place: np.ndarray) -> optimize.OptimizeResult:
        """Nelder-Mead, which copes with kinks and undefined ground."""
        simplex = place + np.array([[0, 0], [1, 0], [0, 1]]) / _MAP_SAMPLES
        return optimize.minimize(
            self._loss_at,
            place,
            method="Nelder-Mead",
            bounds=[(-_SEARCH_REACH, _SEARCH_REACH)] * 2,
            options={"initial_simplex": simplex, "xatol": 1e-9, "fatol": np.inf, "maxfev": 1000},
        )

    def _usable_start(self, wanted: np.ndarray, mesh: np.ndarray) -> np.ndarray:
        """`wanted`, or else the nearest place well inside the part of the map that is defined."""
        wanted = np.clip(wanted, 0, 1)
        if np.isfinite(self._loss_at(wanted)):
            return wanted
        depth = ndimage.distance_transform_edt(np.pad(~self.values.mask, 1))[1:-1, 1:-1]
        inland = mesh[depth >= depth.max() / 3]
        return inland[np.linalg.norm(inland - wanted, axis=1).argmin()]


def _mesh(ticks: np.ndarray) -> np.ndarray:
    return np.stack(np.meshgrid(ticks, ticks), axis=-1)
