"""Tuning records: one JSON file for each chain and extents that were tuned. Unlike kernels, they are never dropped."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Hashable, Iterator, Mapping
from math import log2
from pathlib import Path
from typing import Any, NamedTuple

from fusec.driver.record_migration import schedule_of_format_1
from fusec.ir.graph import Index, fused_index
from fusec.ir.nest import Schedule
from fusec.passes.cpu.schedule import CpuSchedule
from fusec.passes.facts import Facts
from fusec.passes.gpu.layout_choices import LayoutChoices, Side, Via
from fusec.passes.gpu.schedule import GpuSchedule
from fusec.passes.plan.choices import Beside, PlanChoices, StepChoice
from fusec.passes.rewrite.paths import Variant, checked_override
from fusec.support.caches import BoundedCache, digest, disk_folder, publish
from fusec.support.decoding import checked, field_of

FORMAT = 2
_FOLDER = "tuning"
# A record serves extents within this many doublings of its own.
_NEARBY = 1
# A record marks a repacked chain by this key among its paths.
_REPACKED = "repacked"


class Subject(NamedTuple):
    """A call must match a record in all of these; its extents need only be near."""

    target: str
    backend: str
    precision: str
    arrays: tuple[str, ...]
    steps: tuple[str, ...]

    @staticmethod
    def of(facts: Facts, target: str, backend: str, precision: str) -> Subject:
        arrays = [
            f"{tensor.name}: {tensor.dtype}, axes {list(order)}{'' if is_contiguous else ', strided'}"
            for tensor, (order, is_contiguous, *_) in facts.arrays
        ]
        return Subject(target, backend, precision, tuple(arrays), tuple(map(str, facts.ops)))

    @property
    def folder(self) -> Path:
        return records_folder() / digest(json.dumps(self))[:32]


class Record(NamedTuple):
    bounds: Mapping[str, int]
    plan_choices: PlanChoices
    microseconds: float
    version: int = FORMAT
    """The format of the file that it was read from."""

    @property
    def extents(self) -> str:
        return "extents up to " + " ".join(f"{size}={bound}" for size, bound in self.bounds.items())


# Records that could not be written still serve this process.
_unwritten: dict[Path, Record] = {}
# The answers of `record_for`, which would otherwise read a folder for each new extent.
_looked_up: BoundedCache[Hashable, Record | None] = BoundedCache(2048)


def records_folder() -> Path:
    return disk_folder() / _FOLDER


def record_files() -> list[Path]:
    digit = "[0-9a-f]"
    return list(records_folder().glob(f"{digit * 32}/{digit * 16}.json"))


def bounds_of(facts: Facts) -> dict[str, int]:
    return {size: extent.bound for size, extent in facts.sizes}


def record_for(facts: Facts, target: str, backend: str, precision: str) -> Record | None:
    """The nearest record, as it was when this process first looked, or since then last stored one."""
    if not (_unwritten or os.access(f"{disk_folder()}{os.sep}{_FOLDER}", os.F_OK)):  # most users never tune
        return None
    key = facts, target, backend, precision
    try:
        return _looked_up[key]
    except KeyError:
        return _looked_up.remember(key, nearest_record(Subject.of(*key), facts))


def forget_records() -> None:
    _looked_up.clear()


def nearest_record(subject: Subject, facts: Facts) -> Record | None:
    own = bounds_of(facts)

    def doublings(record: Record) -> list[float]:
        return [abs(log2(record.bounds[size] / bound)) for size, bound in own.items()]

    alike = [record for record in _records(subject.folder) if record.bounds.keys() == own.keys()]
    nearby = [record for record in alike if max(doublings(record), default=0) <= _NEARBY]
    return min(nearby, key=lambda record: (sum(doublings(record)), -record.version), default=None)


def store_record(subject: Subject, record: Record) -> None:
    """The record replaces any that was made for the same extents. One of an older format is only outranked, so that
    the release which wrote it can still use it."""
    path = subject.folder / f"{digest(str(FORMAT), json.dumps(record.bounds))[:16]}.json"
    try:
        publish(path, json.dumps(_as_json(subject, record), indent=1).encode() + b"\n")
        _unwritten.pop(path, None)
    except OSError as error:
        _unwritten[path] = record
        warnings.warn(f"the tuned plan will last only for this process: {error}", RuntimeWarning, stacklevel=2)
    forget_records()


def _records(folder: Path) -> Iterator[Record]:
    yield from (record for path, record in _unwritten.items() if path.parent == folder)
    for path in sorted(folder.glob("*.json")) if os.path.isdir(folder) else ():
        try:
            yield _from_json(json.loads(path.read_bytes()))
        except (OSError, ValueError, RecursionError) as error:
            warnings.warn(f"the tuning record {path} is not used: {error}", RuntimeWarning, stacklevel=2)


def _as_json(subject: Subject, record: Record) -> dict[str, Any]:
    measured = {"bounds": record.bounds, "microseconds": record.microseconds}
    return {"format": FORMAT, "subject": subject._asdict(), **measured, **choices_as_json(record.plan_choices)}


def _from_json(data: Any) -> Record:
    version = field_of(checked(data, dict, "it"), "format", int)
    if not 1 <= version <= FORMAT:
        raise ValueError(f"it has format {version}, and this version of fusec reads formats 1 to {FORMAT}")
    bounds = {size: _count(bound) for size, bound in field_of(data, "bounds", dict[str, int]).items()}
    return Record(bounds, choices_from_json(data, version), field_of(data, "microseconds", float), version)


def choices_as_json(plan_choices: PlanChoices) -> dict[str, Any]:
    stored = {name: _choice_as_json(choice) for name, choice in plan_choices.steps}
    paths = dict(plan_choices.variant.paths) | ({_REPACKED: ()} if plan_choices.variant.is_repacked else {})
    return {"paths": paths, "stored": stored}


def choices_from_json(data: dict[str, Any], version: int = FORMAT) -> PlanChoices:
    """The names in a record are only ever compared with a chain's own, and never reach generated code."""
    paths, stored = field_of(data, "paths", dict[str, list[list[int]]]), field_of(data, "stored", dict[str, dict])
    overrides = tuple(checked_override(name, steps) for name, steps in paths.items() if name != _REPACKED)
    steps = tuple((name, _choice_from_json(fields, f"stored[{name!r}]", version)) for name, fields in stored.items())
    return PlanChoices(Variant(overrides, _REPACKED in paths), steps)


def _choice_as_json(choice: StepChoice | None) -> dict[str, Any]:
    if isinstance(choice, Beside):
        return {"beside": choice.result}
    if not isinstance(choice, Schedule):
        return {"library": choice}
    fields: dict[str, Any] = {"tiles": {index.name: size for index, size in choice.tiles}}
    fields["blocks_per_processor"] = choice.blocks_per_processor
    if isinstance(choice, GpuSchedule):
        fields |= {"threads": choice.threads, "atom": choice.atom, "stages": choice.stages}
        fields["persistent"] = choice.persistent.name if choice.persistent else None
        fields["layout"] = {name: str(value) for name, value in choice.layout._asdict().items()}
        fields |= {"cluster": choice.cluster} if choice.cluster > 1 else {}
    elif isinstance(choice, CpuSchedule):
        fields["vectors"] = [index.name for index in choice.vectors]
    return fields


def _choice_from_json(fields: dict[str, Any], place: str, version: int) -> StepChoice:
    def field(name: str, annotation: Any) -> Any:
        return field_of(fields, name, annotation, place)

    if "library" in fields:
        return field("library", str)
    if "beside" in fields:
        return Beside(field("beside", str))
    if version == 1:
        fields = schedule_of_format_1(fields, place)
    tiles = tuple((_index_named(name), _count(size)) for name, size in field("tiles", dict[str, int]).items())
    blocks = _count(field("blocks_per_processor", int), least=0)
    if "vectors" in fields:
        return CpuSchedule(tiles, blocks, tuple(map(_index_named, field("vectors", list[str]))))
    persistent, layout = field("persistent", str | None), field("layout", dict[str, str])
    to_store, to_product, fastest = (field_of(layout, name, str, f"{place}.layout") for name in LayoutChoices._fields)
    return GpuSchedule(
        tiles,
        blocks,
        threads=_count(field("threads", int)),
        atom=field("atom", str),
        stages=_count(field("stages", int)),
        persistent=_index_named(persistent) if persistent else None,
        layout=LayoutChoices(Via(to_store), Via(to_product), Side(fastest)),
        cluster=_count(field("cluster", int)) if "cluster" in fields else 1,
    )


def _index_named(name: str) -> Index:
    """A record has no sizes. It names a fused index by its pieces, as in "i2*i0"."""
    pieces = [Index(piece, "") for piece in name.split("*")]
    return fused_index(pieces) if len(pieces) > 1 else pieces[0]


def _count(value: int, least: int = 1) -> int:
    if not least <= value < 1 << 63:
        raise ValueError(f"{value} is not a count of at least {least}")
    return value
