"""Results as netCDF files, which hold data only: loading one runs no code."""

import os
import uuid
from pathlib import Path

import xarray as xr

from sgdjax.results.comparisons import keyed_by_method

FORMAT_VERSION = 1


def save(
    results: xr.Dataset | xr.DataTree, path: str | os.PathLike, *, overwrite: bool = False
) -> None:
    """Writes a sweep or a comparison to a netCDF file, wholly or not at all.

    `xarray.open_dataset` opens a sweep's file, and `xarray.open_datatree` a comparison's.

    Args:
        results: What `sj.sweep` or `sj.compare` returned.
        path: The file. Missing folders are made.
        overwrite: Whether to replace a file that holds anything other than these results.
    """
    stamped = results.copy()
    stamped.attrs = {**results.attrs, "format_version": FORMAT_VERSION}
    if not overwrite and Path(path).exists() and not _holds(path, stamped):
        raise ValueError(
            f"{path} already holds something else. Choose another path, or pass overwrite=True."
        )
    # HDF5 does not recover from a failed write, so it only ever writes to memory.
    write_atomically(path, stamped.to_netcdf(engine="h5netcdf"))


def load(path: str | os.PathLike) -> xr.Dataset | xr.DataTree:
    """Reads what `save` wrote into memory: a Dataset for a sweep, a DataTree for a comparison."""
    if not Path(path).is_file():
        raise ValueError(f"There is no result file at {path}.")
    try:
        with xr.open_datatree(path, engine="h5netcdf") as tree:
            tree.load()
    except (OSError, KeyError, RuntimeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or is not a netCDF-4 file ({error}).") from error
    version = tree.attrs.get("format_version")
    if version is None:
        raise ValueError(f"{path} is not a result of sgdjax: it has no format version.")
    if str(version) != str(FORMAT_VERSION):
        raise ValueError(
            f"{path} has format version {version}, but this sgdjax reads version "
            f"{FORMAT_VERSION}. Install the sgdjax that wrote it, or a later one."
        )
    return keyed_by_method(tree) if tree.children else tree.to_dataset()


def write_atomically(path: str | os.PathLike, content: bytes | memoryview) -> None:
    """Replaces a file in one step, so that a crash or a full disk leaves the old one whole."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _holds(path: str | os.PathLike, results: xr.Dataset | xr.DataTree) -> bool:
    try:
        stored = load(path)
    except ValueError:
        return False
    return _tree(stored).identical(_tree(results))


def _tree(results: xr.Dataset | xr.DataTree) -> xr.DataTree:
    return results if isinstance(results, xr.DataTree) else xr.DataTree(results)
