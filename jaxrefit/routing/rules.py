"""Findings, and the rules that follow a sample's routes from the rollout into the model: 2 to 7."""

import collections
import dataclasses
import html
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxrefit.core.reports import Table, Tabular, printable
from jaxrefit.routing.records import (
    BACKWARD,
    FETCH_STAGE_OF,
    FORWARD,
    Action,
    Assignment,
    Fetch,
    ForwardCheck,
    Record,
    Rows,
    Sample,
    Shard,
    read_row_hashes,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TraceFinding:
    """One failure or warning. A field that does not apply, or cannot be told, is None.

    Attributes:
        rule: The number of the rule, or None for a file or a line that cannot be read.
        message: What was expected and what was found.
        key: The sample.
        stage: The fetch or replay stage.
        layer: The model's layer, from 1.
        payload_idx: The layer's place on the L axis, from 0.
        token: The position in the sample, from 0.
        rank: The process that wrote the record.
    """

    rule: int | None
    message: str
    key: str | None = None
    stage: str | None = None
    layer: int | None = None
    payload_idx: int | None = None
    token: int | None = None
    rank: int | None = None

    def __str__(self) -> str:
        names = ("rule", "key", "stage", "layer", "payload_idx", "token", "rank")
        values = ((name, getattr(self, name)) for name in names)
        place = ", ".join(f"{name} {value!r}" for name, value in values if value is not None)
        return printable(f"{place}: {self.message}" if place else self.message)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TraceReport(Tabular):
    """The result of ``check_trace``. It prints as ``jaxrefit check-trace`` does.

    Attributes:
        counts: The number of records by ``"event"``, ``"rank"``, ``"stage"`` and ``"action"``.
        fallback_share: The share of the rollouts' rows that are all -1.
        failures: Unreadable lines first, then by rule, then in the order of the samples.
        warnings: What is worth a look, but does not fail the trace.
    """

    counts: Mapping[str, Mapping[str | int, int]]
    fallback_share: float
    failures: tuple[TraceFinding, ...]
    warnings: tuple[TraceFinding, ...]

    @property
    def passed(self) -> bool:
        """Whether there are no failures. Warnings do not count."""
        return not self.failures

    def _table(self) -> Table:
        rows = [
            (printable(f"{field} {value}"), f"{count:,}")
            for field, counts in self.counts.items()
            for value, count in counts.items()
        ]
        return Table([*rows, ("fallback share", f"{self.fallback_share:.2%}")])

    def _verdict(self) -> str:
        lines = [f"warning: {warning}" for warning in self.warnings]
        lines.append("PASS" if self.passed else "FAIL")
        return "\n".join(lines + [f"  {failure}" for failure in self.failures])

    def __str__(self) -> str:
        return f"{super().__str__()}\n{self._verdict()}"

    def _repr_html_(self) -> str:
        return f"{super()._repr_html_()}<pre>{html.escape(self._verdict())}</pre>"


R = TypeVar("R", bound=Record)
Findings = Iterator[TraceFinding]
_Part = tuple[Rows, int]  # Installed rows, and the rank that installed them.
_Hashes = tuple[np.ndarray, str]  # Positions in a sample, and the hash of the row at each.


class Trace:
    """Records in order of time, with the replay stages that they must cover."""

    def __init__(self, records: list[Record], stages: Sequence[str]) -> None:
        self.records, self.stages = records, stages
        self.references: dict[str, Sample] = {}
        self._reused = set()
        for record in self.of(Sample):
            if _hash(self.references.setdefault(record.key, record)) != _hash(record):
                self._reused.add(record.key)
        self.layers = max((len(r.layer_digests) for r in self.references.values()), default=0)
        self._numbers = {r.payload_idx: r.layer_number for r in self.of(Assignment)}

    def of(self, kind: type[R], stage: str | None = None) -> list[R]:
        return [r for r in self.records if type(r) is kind and stage in (None, r.stage)]

    def layer(self, payload_idx: int) -> dict[str, Any]:
        """Both names of a layer, as fields of a finding."""
        return {"payload_idx": payload_idx, "layer": self._numbers.get(payload_idx)}

    def row(self, token: int, payload_idx: int) -> dict[str, Any]:
        """One token's route in one layer, as fields of a finding."""
        return {"token": token, **self.layer(payload_idx)}

    def hint(self, key: str) -> str:
        if key not in self._reused:
            return ""
        return " Several rollouts have this key: use one key a sample, and one directory a run."


def fetches_match(trace: Trace) -> Findings:
    """Rule 2."""
    fetches = collections.defaultdict(list)
    for record in trace.of(Fetch):
        fetches[record.key, record.stage].append(record)
    stages = [FETCH_STAGE_OF[stage] for stage in trace.stages]
    for (key, reference), stage in itertools.product(trace.references.items(), stages):
        place: dict[str, Any] = {"rule": 2, "key": key, "stage": stage}
        if not fetches[key, stage]:
            yield TraceFinding(**place, message="the sample was rolled out, but never fetched.")
        for fetch in fetches[key, stage]:
            for fields, message in _fetch_differences(trace, reference, fetch):
                message += trace.hint(key)
                yield TraceFinding(**place, **fields, rank=fetch.rank, message=message)


def _fetch_differences(
    trace: Trace, reference: Sample, fetch: Fetch
) -> Iterator[tuple[dict[str, Any], str]]:
    expected, found = (r.routed_experts.valid_shape for r in (reference, fetch))
    if expected != found or _hash(reference) != _hash(fetch):
        pairs = zip(reference.layer_digests, fetch.layer_digests, strict=False)
        layers = [index for index, (a, b) in enumerate(pairs) if a != b]
        fields, message = {}, "the fetched routes are not the rollout's"
        if layers:
            expected_rows, found_rows = (r.layer_row_hashes[layers[0]] for r in (reference, fetch))
            token = _first_difference(expected_rows, [(np.arange(found[0]), found_rows)])
            fields = trace.layer(layers[0]) | {"token": token}
            message += f", in payload_idx {_ranges(layers)}"
        if expected != found:
            message += f": expected shape {list(expected)}, found {list(found)}"
        yield fields, f"{message}."
    if fetch.input_ids is not None:
        if reference.input_ids is None:
            yield {}, "the fetch has input_ids, but the rollout traced none to compare them with."
        elif reference.input_ids != fetch.input_ids:
            yield {}, "the fetched input_ids are not the rollout's."


def stages_replay(trace: Trace) -> Findings:
    """Rule 3."""
    for stage in trace.stages:
        if not trace.of(Assignment, stage):
            yield TraceFinding(rule=3, stage=stage, message="no routes were assigned to any layer.")
        seen = {record.action for record in trace.of(Action, stage)}
        for action in (FORWARD, BACKWARD)[: 2 if stage == "train" else 1]:
            if action not in seen:
                yield TraceFinding(rule=3, stage=stage, message=f"there is no {action} action.")


def forwards_match(trace: Trace, required: bool) -> Findings:
    """Rule 4."""
    records = trace.of(ForwardCheck)
    if required and not records:
        advice = "Set JAXREFIT_R3_TRACE_VERIFY_FORWARD=1, and pass used= to trace_replay."
        yield TraceFinding(rule=4, message=f"there is no forward-verify record. {advice}")
    for record in records:
        if not record.matches_expected:
            mismatch = record.mismatch
            detail = f": {mismatch.message}" if mismatch else ""
            yield TraceFinding(
                rule=4,
                **_place(record),
                key=mismatch.key if mismatch else None,
                token=mismatch.token if mismatch else None,
                message=f"the model did not use the installed routes{detail}.",
            )


def identity_verified(trace: Trace, required: bool) -> Findings:
    """Rule 5."""
    records = trace.of(Shard)
    if required and not any(r.cp_token_identity_verified_count for r in records):
        yield TraceFinding(rule=5, message="no context-parallel record has a verified token.")


def installed_match(trace: Trace) -> Findings:
    """Rule 6."""
    # By stage, key and payload_idx, then by content, so that identical entries count once.
    entries: dict[Any, dict[Any, _Part]] = collections.defaultdict(dict)
    readable = set()
    for record in (r for stage in trace.stages for r in trace.of(Assignment, stage)):
        stage, index = record.stage, record.payload_idx
        if record.samples is None:
            message = (
                "the installed rows cannot be traced to samples. Trace the fetch first, and "
                "pass keys= and token_identity= if the rows are not the fetched (B, S)."
            )
            yield TraceFinding(rule=6, **_place(record), payload_idx=index, message=message)
            continue
        readable.add((stage, index))
        for key, entry in record.samples.items():
            content = entry.rows, entry.digest
            entries[stage, key, index].setdefault(content, (entry, record.rank))

    for (key, reference), stage in itertools.product(trace.references.items(), trace.stages):
        layers = {
            index: list(entries[stage, key, index].values())
            for index in range(len(reference.layer_digests))
            if (stage, index) in readable  # One that is not has a failure of its own.
        }
        if wrong := [i for i, parts in layers.items() if not _adds_up(reference, i, parts)]:
            yield _not_installed(trace, reference, stage, wrong, layers[wrong[0]])


def layers_agree(trace: Trace) -> Findings:
    """The rest of rule 6: each layer took its own slice, and its forward check expected that."""
    for stage in trace.stages:
        records = trace.of(Assignment, stage)
        pairs = {(record.layer_number, record.payload_idx): record for record in records}
        for (_, index), record in pairs.items():
            if 0 < trace.layers <= index:
                message = f"routes were installed past the rollout's {trace.layers} layers."
                yield TraceFinding(rule=6, **_place(record), payload_idx=index, message=message)
        for before, after in itertools.pairwise(sorted(pairs)):
            if before[0] == after[0] or before[1] >= after[1]:
                message = (
                    "expected payload_idx to rise with the layer, but layer "
                    f"{after[0]} was given payload_idx {after[1]}."
                )
                yield TraceFinding(
                    rule=6, **_place(pairs[before]), payload_idx=before[1], message=message
                )
    assigned = {(*_place(r).values(), r.tensor.sha256) for r in trace.of(Assignment)}
    for check in trace.of(ForwardCheck):
        if (*_place(check).values(), check.expected.sha256) not in assigned:
            message = "the forward check expected routes that were never assigned to this layer."
            yield TraceFinding(rule=6, **_place(check), message=message)


def _adds_up(reference: Sample, index: int, parts: list[_Part]) -> bool:
    total = sum(part.rows for part, _ in parts), sum(int(part.digest, 16) for part, _ in parts)
    expected = reference.valid_length, int(reference.layer_digests[index], 16)
    return (total[0], total[1] % 2**64) == expected


def _not_installed(
    trace: Trace, reference: Sample, stage: str, wrong: list[int], parts: list[_Part]
) -> TraceFinding:
    expected = reference.layer_row_hashes[wrong[0]]
    token = _first_difference(expected, [_hashes(part) for part, _ in parts])
    culprits = [rank for part, rank in parts if token in _wrong_rows(expected, _hashes(part))]
    rows, length = sum(part.rows for part, _ in parts), reference.valid_length
    message = f"the installed routes are not the rollout's, in payload_idx {_ranges(wrong)}"
    if rows != length:
        message += f": expected {length:,} rows, found {rows:,}"
    return TraceFinding(
        rule=6,
        key=reference.key,
        stage=stage,
        **trace.layer(wrong[0]),
        token=token,
        rank=culprits[0] if culprits else None,
        message=f"{message}.{trace.hint(reference.key)}",
    )


def _first_difference(reference: str, parts: list[_Hashes]) -> int | None:
    """The first position that ``parts`` get wrong or leave out, or else the first they repeat."""
    length = len(read_row_hashes(reference))
    positions = np.concatenate([np.arange(0), *(positions for positions, _ in parts)])
    held = np.bincount(positions[positions < length], minlength=length)
    wrong = np.concatenate([np.flatnonzero(held == 0), *(_wrong_rows(reference, p) for p in parts)])
    if not wrong.size:
        wrong = np.flatnonzero(held > 1)
    return int(wrong.min()) if wrong.size else None


def _wrong_rows(reference: str, part: _Hashes) -> np.ndarray:
    # The -1 is for positions past the end, where no hash may match.
    expected = np.append(read_row_hashes(reference).astype(np.int32), -1)
    positions, found = part
    return positions[expected.take(positions, mode="clip") != read_row_hashes(found)]


def _hashes(part: Rows) -> _Hashes:
    return np.concatenate([np.arange(*span) for span in part.spans]), part.row_hashes


def nothing_missing(trace: Trace) -> Findings:
    """Rule 7."""
    for stage in trace.stages:
        records = trace.of(Assignment, stage)
        if not records:
            continue
        for first, names in _gaps({r.payload_idx for r in records}, trace.layers):
            message = f"no routes were assigned to payload_idx {names}, of {trace.layers} layers."
            yield TraceFinding(rule=7, stage=stage, **trace.layer(first), message=message)
        size = max(record.world_size for record in records)
        for first, names in _gaps({r.rank for r in records}, size):
            message = f"there is no assignment from rank {names}, of {size}. Gather every file."
            yield TraceFinding(rule=7, stage=stage, rank=first, message=message)
    shards = trace.of(Shard)
    for stage in dict.fromkeys(record.stage for record in shards):
        of_stage = trace.of(Shard, stage)
        size = max(record.cp_size for record in of_stage)
        for _, names in _gaps({r.cp_rank for r in of_stage}, size):
            message = (
                f"there is no record of cp_rank {names}, of {size}. A process that holds several "
                "needs JAXREFIT_R3_TRACE_MICROBATCHES of at least that many."
            )
            yield TraceFinding(rule=7, stage=stage, message=message)


def _gaps(present: set[int], size: int) -> Iterator[tuple[int, str]]:
    """The start and the name of each run of numbers below ``size`` that are not present."""
    for before, after in itertools.pairwise([-1, *sorted(n for n in present if n < size), size]):
        if after - before > 1:
            yield before + 1, _range(before + 1, after - 1)


def _ranges(numbers: Iterable[int]) -> str:
    groups = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in group] for _, group in groups)
    return ", ".join(_range(run[0], run[-1]) for run in runs)


def _range(first: int, last: int) -> str:
    return f"{first}-{last}" if last > first else str(first)


def _hash(sample: Sample) -> str:
    return sample.routed_experts.valid_sha256


def _place(record: Assignment | ForwardCheck) -> dict[str, Any]:
    return {"stage": record.stage, "layer": record.layer_number, "rank": record.rank}
