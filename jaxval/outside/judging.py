"""Judges the outputs that a program has left for the cases of an exported folder."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import numpy as np

from jaxval.bounds.model import Model
from jaxval.cases.saved import SavedCase, portable
from jaxval.core import npy
from jaxval.core.call import Call, OutputSpec
from jaxval.core.encoding import JsonObject, to_json
from jaxval.core.errors import Violation, require
from jaxval.core.privacy import short_path
from jaxval.core.result import ERROR, UNSUPPORTED, Result
from jaxval.outside.manifest import GUARD, POISON, Entry, Manifest, inside
from jaxval.reproducer.script import recorded_script
from jaxval.runner.known import KnownFailure, KnownIndex, require_no_stray_space
from jaxval.runner.trial import BY_VALUE
from jaxval.targets.device import Device, describe_environment
from jaxval.verdict.agreement import reconciled
from jaxval.verdict.contract import Arrays, as_returned
from jaxval.verdict.diagnosis import Diagnoser, Leads
from jaxval.verdict.judge import judge
from jaxval.verdict.matching import Matcher
from jaxval.verdict.outcomes import from_exception, pending
from jaxval.verdict.trading import TradesSeen

_MISSING, _STRAY = "missing output", "stray write"
_SUFFIXES = (".npy", ".bin", ".guarded", ".unsupported")


class Judging:
    """`outputs` is a folder that stands in for the exported one's own `outputs`."""

    def __init__(
        self,
        path: Path,
        model: Model,
        outputs: Path | None = None,
        known: tuple[KnownFailure, ...] = (),
    ) -> None:
        require(outputs is None or outputs.is_dir(), f"there is no folder {outputs}")
        self.manifest, self._model, self._outputs = Manifest.load(path), model, outputs
        require_no_stray_space(known, self.manifest.entries)
        self._known, self._known_index = known, KnownIndex(known)
        self._kernel = f"<outputs in {short_path(outputs or self.manifest.path.parent)}>"
        self.unusable: list[str] = []
        """What is wrong with each output file so far that could be neither judged nor excused."""
        self._matcher, self._causes = Matcher(), set[str]()
        self._dtypes = {entry.case.program.dtype for entry in self.manifest.entries.values()}
        self._trading: dict[str, dict[str, TradesSeen]] = {}
        """By operator and dtype."""

    def results(self) -> Iterator[Result]:
        entries = self.manifest.entries.values()
        for _, alike in itertools.groupby(entries, lambda entry: entry.case.program):
            yield from map(self._known_index.excused, self._of_one_program(list(alike)))

    @property
    def header(self) -> JsonObject:
        """What `run.json` says of this run."""
        judged = {"kernel": self._kernel, "model": self._model.declared(), "known": self._known}
        return describe_environment(Device("files", "another program", "numpy")) | {
            "arrays": "files",
            "seed": self.manifest.settings["seed"],
            "cases": len(self.manifest.entries),
            "settings": self.manifest.settings | to_json(judged),
            "left_out": self.manifest.left_out,
        }

    def _of_one_program(self, entries: list[Entry]) -> list[Result]:
        """The kernel cannot be asked again, so only its other answers can show why it declined."""
        trading = self._trading.setdefault(entries[0].operator.name, defaultdict(TradesSeen))
        diagnoser = Diagnoser(Leads(self._causes, trading=trading), is_one_of_many=True)
        results = [self._result(entry, diagnoser) for entry in entries]
        kinds = [(entry.attrs, [x.get("qinfo") for x in entry.inputs]) for entry in entries]
        taken = [kind for kind, result in zip(kinds, results) if result.digest]
        for i, result in enumerate(results):
            if result.status == UNSUPPORTED and kinds[i] in taken:
                results[i] = replace(result, status=ERROR, reason="declined").with_note(BY_VALUE)
        return reconciled(results, entries[0].operator)

    def _result(self, entry: Entry, diagnoser: Diagnoser) -> Result:
        operator, call = entry.operator, self.manifest.call(entry)
        blank = pending(operator, entry.case)
        try:
            outputs = self._read(entry, call)
        except (Violation, NotImplementedError) as error:
            result = from_exception(blank, error)
            is_known = self._known_index.matching(result.id)
            if result.failed and result.reason != _STRAY and not is_known:
                self.unusable.append(result.detail)
            return replace(result, status=ERROR) if result.reason == _MISSING else result
        output, model = as_returned(outputs), self._model.for_dtype(blank.dtype, self._dtypes)
        result = judge(blank, operator, call, output, model, self._matcher, diagnoser)
        if result.mismatch:
            place = f"in {PurePosixPath(entry.outputs[0]).with_suffix('')}"
            return replace(result, detail=f"{place}\n{result.detail}".rstrip())
        return result

    def _read(self, entry: Entry, call: Call) -> Arrays:
        folder = self._outputs or self.manifest.path.parent
        names = [PurePosixPath(name).name if self._outputs else name for name in entry.outputs]
        specs = entry.operator.output_specs(call)
        return tuple(_read_output(folder, name, spec) for name, spec in zip(names, specs))

    def saved(self, failure: Result) -> SavedCase:
        """The kernel is out of reach, so the case cannot be shrunk."""
        entry = self.manifest.entries[failure.id]
        call = self.manifest.call(entry)
        outputs = self._read(entry, call) if failure.mismatch else ()
        names = tuple(str(x["name"]) for x in entry.inputs)
        model = self._model.for_dtype(failure.dtype, self._dtypes)
        saved = SavedCase(failure, call, outputs, model, self._kernel, "numpy")
        saved = replace(saved, input_names=names)
        return replace(saved, reproducer=recorded_script(entry.operator, saved))


def _read_output(folder: Path, name: str, spec: OutputSpec) -> np.ndarray:
    """The array in the .npy file `name`, or in the raw .bin or .guarded file beside it.

    Raises a Violation that names the file, or NotImplementedError if there is an .unsupported one.
    """
    names = [str(PurePosixPath(name).with_suffix(s)) for s in _SUFFIXES]
    found = [each for each in names if inside(folder, each).is_file()]
    if not found:
        raise Violation(_MISSING, f"{names[0]} is missing, and so is {names[1]}")
    if len(found) > 1:
        raise Violation("ambiguous output", f"{' and '.join(found)} both exist: keep one")
    if found[0] == names[-1]:
        raise NotImplementedError(f"marked as unsupported\nby {found[0]}")
    try:
        return _read_file(folder / found[0], spec)
    except Violation as violation:
        reason = violation.reason
        reason = reason if reason.startswith(("wrong", _STRAY)) else f"{reason} output"
        raise Violation(reason, f"{found[0]} {violation.detail}") from None
    except OSError as error:
        raise Violation("unreadable output", f"{found[0]}: {error.strerror}") from None


def _read_file(path: Path, spec: OutputSpec) -> np.ndarray:
    stored = portable(np.empty(0, spec.storage)).dtype
    with path.open("rb") as file:
        if path.suffix == ".npy":
            header = npy.read_header(file, path.stat().st_size)
            _check_header(header, spec, stored)
        else:
            header = npy.Header(spec.shape, False, stored.newbyteorder("<"))
            guard = GUARD if path.suffix == ".guarded" else 0
            npy.require_size(max(path.stat().st_size - 2 * guard, 0), spec.shape, spec.storage)
            if guard:
                _check_guards(file)
        return npy.read_values(file, header).view(spec.storage)


def _check_guards(file: BinaryIO) -> None:
    """Leaves the file at the first element."""
    for side, place in (("after", (-GUARD, os.SEEK_END)), ("before", (0, os.SEEK_SET))):
        file.seek(*place)
        if file.read(GUARD) != bytes([POISON]) * GUARD:
            raise Violation(_STRAY, f"shows that the kernel wrote {side} its output")


def _check_header(header: npy.Header, spec: OutputSpec, stored: np.dtype) -> None:
    if header.shape != spec.shape:
        raise Violation("wrong shape", f"has shape {header.shape}, expected {spec.shape}")
    # .npy has no name for bfloat16, so its bits come as integers or, from ml_dtypes, as void.
    kinds = stored.kind if stored == spec.storage else "uiV"
    if header.dtype.kind not in kinds or header.dtype.itemsize != stored.itemsize:
        raise Violation("wrong dtype", f"has dtype {header.dtype}, expected {stored}")
