"""Results as netCDF files, which hold data only: loading one runs no code."""

import hashlib
import os
import uuid
from pathlib import Path

import xarray as xr

from sgdjax.results.comparisons import keyed_by_method

#: Version 1 is a netCDF-4 file. Version 2 appends `_CHECKSUM_MARK` and the file's SHA-256 in hex,
#: which netCDF readers ignore. HDF5's own checksums leave out text and small variables.
FORMAT_VERSION = 2
_CHECKSUM_MARK = b"\nsgdjax sha256 "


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
    if not overwrite and Path(path).exists() and not holds(path, results):
        raise ValueError(
            f"{path} already holds something else. Choose another path, or pass overwrite=True."
        )
    # HDF5 does not recover from a failed write, so it only ever writes to memory.
    content = _stamped(results).to_netcdf(engine="h5netcdf")
    write_atomically(path, b"".join([content, _checksum(content)]))


def load(path: str | os.PathLike) -> xr.Dataset | xr.DataTree:
    """Reads what `save` wrote into memory: a Dataset for a sweep, a DataTree for a comparison.

    `path` can also be a checkpoint's folder, or the command's, even while a call is running there.

    Raises:
        ValueError: If the file is missing, damaged, or of a later format.
    """
    if Path(path).is_dir():
        from sgdjax.sweeping.opening import load_folder  # It builds on this module.

        return load_folder(Path(path))
    if not Path(path).is_file():
        raise ValueError(f"There is no result file at {path}.")
    has_checksum = _verified(path)
    try:
        with xr.open_datatree(path, engine="h5netcdf") as tree:
            tree.load()
    except (OSError, KeyError, RuntimeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or is not a netCDF-4 file ({error}).") from error
    version = tree.attrs.get("format_version")
    if version is None:
        raise ValueError(f"{path} is not a result of sgdjax: it has no format version.")
    if str(version) not in ("1", "2"):
        raise ValueError(
            f"{path} has format version {version}, but this sgdjax reads up to version "
            f"{FORMAT_VERSION}. Install the sgdjax that wrote it, or a later one."
        )
    # A file that xarray wrote has no checksum, and nothing after its netCDF either.
    if str(version) != "1" and not has_checksum and _has_ending(path):
        raise ValueError(f"{path} is damaged: its checksum is unreadable. Restore or rerun it.")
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


def _checksum(content: bytes | memoryview) -> bytes:
    return _CHECKSUM_MARK + hashlib.sha256(content).hexdigest().encode()


def _verified(path: str | os.PathLike) -> bool:
    """Whether the file ends in a checksum. Raises if that does not match, before HDF5 reads it."""
    file, size = memoryview(Path(path).read_bytes()), len(_checksum(b""))
    content, ending = file[:-size], bytes(file[-size:])
    if not ending.startswith(_CHECKSUM_MARK):
        return False
    if ending != _checksum(content):
        raise ValueError(f"{path} is damaged: its checksum does not match. Restore or rerun it.")
    return True


def _has_ending(path: str | os.PathLike) -> bool:
    import h5py

    with h5py.File(path) as file:
        return len(file.id.get_file_image()) < Path(path).stat().st_size


def holds(path: str | os.PathLike, results: xr.Dataset | xr.DataTree) -> bool:
    """Whether the file has just these results."""
    try:
        stored = load(path)
    except ValueError:
        return False
    return _stamped(stored).identical(_stamped(results))


def _stamped(results: xr.Dataset | xr.DataTree) -> xr.DataTree:
    """A copy that carries this format's version, as a tree with a sweep at its root."""
    tree = results.copy() if isinstance(results, xr.DataTree) else xr.DataTree(results)
    tree.attrs = {**results.attrs, "format_version": FORMAT_VERSION}
    return tree
