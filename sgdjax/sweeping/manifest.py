"""`sweep.json`: which jobs a checkpoint holds, and what its earlier calls asked for."""

import dataclasses
import itertools
import json
import os
import reprlib
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from sgdjax.results.storage import write_atomically
from sgdjax.sweeping.axes import Horizon
from sgdjax.sweeping.grid import Sweep
from sgdjax.sweeping.provenance import Identity
from sgdjax.sweeping.stored_runs import CheckpointError, damaged

FORMAT_VERSION = 2
NAME = "sweep.json"


class DifferenceError(Exception):
    """A call cannot continue a checkpoint. Its one argument says what the checkpoint has."""


@dataclasses.dataclass
class Manifest:
    """What a checkpoint says about its runs.

    Attributes:
        labels: For each job that was ever asked for, its batch size and looped hyperparameters.
            Its position here numbers its files.
        identities: What each of those jobs computes.
        lengths: The `horizon` of each call that lengthened the sweep, and whether it
            `is_finished`. One from format 1 also lists its `stops` by batch size.
        finished: The seeds, and the values along each axis, of the last call that finished.
        first_format: The format that the checkpoint began in.
    """

    labels: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    identities: list[Identity] = dataclasses.field(default_factory=list)
    lengths: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    finished: dict[str, list[Any]] = dataclasses.field(default_factory=dict)
    first_format: int = FORMAT_VERSION

    def note_job(self, label: dict[str, Any], identity: Identity) -> int:
        """Sets a job's identity, and gives its number."""
        if label not in self.labels:
            self.labels.append(label)
            self.identities.append(identity)
        number = self.labels.index(label)
        self.identities[number] = identity
        return number

    def require_finished_runs(self, axes: dict[str, list[Any]]) -> None:
        """Refuses a call whose result would lack runs that the last one had."""
        for name, values in self.finished.items():
            if missing := sorted(set(values) - set(axes.get(name, ()))):
                listed = reprlib.repr(missing)
                raise DifferenceError(f"it also has {name} {listed}, and runs can only be added")

    def note_length(self, sweep: Sweep) -> np.ndarray:
        """Takes on a sweep's length, and gives the step of each record at each batch size.

        The records of shorter calls stay. A call that did not finish is forgotten, unless it is
        on the way to this one.
        """
        new, wanted = sweep.horizon, sweep.stops(sweep.horizon)
        stops, kept, is_known = wanted[:, :1], [], False
        for length in self.lengths:
            old = _horizon(**length["horizon"])
            # A mistaken length can be past the limit on steps at a batch size that is new.
            is_longer = old.unit == new.unit and old.length > new.length
            own = wanted + 1 if is_longer else sweep.stops(old)
            lead = wanted[:, -1] - own[:, -1]
            is_same = np.array_equal(own, wanted)
            if sweep.rule.shape is not None and lead.any():
                raise DifferenceError(f"its schedule was shaped to end after {_worded(old)}")
            if is_same or (lead.min() >= 0 and (lead.any() or old.length < new.length)):
                stops = _joined(stops, _as_recorded(length, own, sweep.batch_sizes.labels))
                kept.append(length)
                is_known |= is_same
            elif length["is_finished"] and lead.min() < 0:
                raise DifferenceError(f"it runs for {_worded(old)}, and can only be lengthened")
            elif length["is_finished"]:
                raise DifferenceError(f"it has records={old.records} with {old.spacing} spacing")
        stops = _joined(stops, wanted)
        if not is_known:
            if isinstance(new.records, tuple) and not all(map(np.all, map(np.isin, wanted, stops))):
                raise DifferenceError("its runs have passed some of these records without them")
            kept.append({"horizon": dataclasses.asdict(new), "is_finished": False})
        self.lengths = kept
        return stops

    def note_finish(self, axes: dict[str, list[Any]]) -> None:
        self.finished, self.lengths[-1]["is_finished"] = axes, True

    def write(self, folder: Path) -> None:
        """Leaves a file that is up to date alone, so that a full disk does not stop a reader."""
        fields = {"format_version": FORMAT_VERSION, **vars(self)}
        content = json.dumps({**fields, "checksum": _checksum(fields)}).encode()
        path = folder / NAME
        if not path.exists() or path.read_bytes() != content:
            write_atomically(path, content)


def read_fields(folder: Path) -> tuple[int, dict[str, Any]]:
    """The format version of a folder's `sweep.json`, and its other fields."""
    path = folder / NAME
    try:
        fields = json.loads(path.read_bytes())
        version = fields["format_version"]
    except FileNotFoundError:
        raise damaged(path, "it is missing") from None
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(path, error) from error
    if version not in (1, FORMAT_VERSION):
        raise CheckpointError(
            f"{path} has format version {version}, but this sgdjax reads up to version "
            f"{FORMAT_VERSION}. Install the sgdjax that wrote it, or a later one."
        )
    if fields.pop("checksum", None) != _checksum(fields):
        raise damaged(path, "its checksum is wrong")
    return fields.pop("format_version"), fields


def fixed_dtype(folder: str | os.PathLike[str] | None) -> str | None:
    """The float that a checkpoint goes on in if it began under 0.1.0, or else None."""
    if folder is None or not has_runs(Path(folder)):
        return None
    version, fields = read_fields(Path(folder))
    if version == 1:
        return fields["settings"]["dtype"]
    return fields["identities"][0]["settings"]["dtype"] if fields["first_format"] == 1 else None


def has_runs(folder: Path) -> bool:
    """Whether a sweep has stored any runs in the folder."""
    return any(folder.glob("runs-*.npz"))


def axes_of(sweep: Sweep) -> dict[str, list[Any]]:
    """The values along each axis. Those that JSON cannot hold go by their positions."""
    axes = filter(None, (sweep.batch_sizes, sweep.rule.axis, *sweep.hyperparameters))
    values = {x.name: x.labels.tolist() if x.is_plain else list(range(len(x))) for x in axes}
    return {**values, "seed": sweep.seeds.tolist()}


def labels_of(axes: dict[str, list[Any]]) -> list[dict[str, Any]]:
    """Each job's values along the looped axes, in the order of a sweep's jobs."""
    looped = {name: axes[name] for name in axes if name not in ("seed", *vmapped_in(axes))}
    return [dict(zip(looped, x, strict=True)) for x in itertools.product(*looped.values())]


def vmapped_in(axes: dict[str, list[Any]]) -> list[str]:
    """The axes whose product is a job's points."""
    return [name for name in axes if name != "batch_size" and isinstance(axes[name][0], float)]


def _as_recorded(length: dict[str, Any], own: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The stops that a length lists, where it has any, in place of its horizon's `own`."""
    known = {size: np.array(stops) for size, stops in length.get("stops", ())}
    some = next(iter(known.values()), own[0])
    if len(some) != own.shape[1]:
        # A new batch size needs as many records as the others, so scale theirs.
        own = -(-some * own[:, -1:] // some[-1])
    return np.stack([known.get(size, row) for size, row in zip(sizes, own, strict=True)])


def _joined(earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    """The earlier records, then those of the later ones that lie past them at some batch size."""
    ends = earlier[:, -1:]
    return np.hstack([earlier, np.maximum(later[:, (later > ends).any(axis=0)], ends)])


def _horizon(records: int | list[float], **rest: Any) -> Horizon:
    return Horizon(records=tuple(records) if isinstance(records, list) else records, **rest)


def _worded(horizon: Horizon) -> str:
    return f"{horizon.length:g} {horizon.unit}"


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields).encode())
