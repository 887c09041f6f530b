"""Judges the outputs that a program has left for the cases of an exported folder."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path, PurePosixPath
from typing import Any

from jaxval.bounds.model import Model
from jaxval.cases.saved import SavedCase
from jaxval.core.call import Call
from jaxval.core.errors import Violation, require
from jaxval.core.result import ERROR, Result
from jaxval.outside.manifest import Entry, Manifest
from jaxval.outside.outputs import MISSING, read_output
from jaxval.report.diagnosis import Evidence
from jaxval.reproducer.script import recorded_script
from jaxval.runner.examine import Arrays
from jaxval.runner.judge import from_exception, judge, pending
from jaxval.runner.matching import Matcher
from jaxval.targets.device import Device, describe_environment

_LARGEST_DIAGNOSED = 2**22


class Judging:
    """`outputs` is a folder that stands in for the exported one's own `outputs`."""

    def __init__(self, path: Path, model: Model, outputs: Path | None = None) -> None:
        require(outputs is None or outputs.is_dir(), f"there is no folder {outputs}")
        self.manifest, self._model, self._outputs = Manifest.load(path), model, outputs
        self._kernel = f"<outputs in {outputs or self.manifest.path.parent}>"
        self.unusable: list[str] = []
        """What is wrong with each output file so far that could not be judged."""

    def results(self) -> Iterator[Result]:
        return map(self._result, self.manifest.entries.values())

    @property
    def header(self) -> dict[str, Any]:
        """What `run.json` says of this run."""
        settings = self.manifest.settings | {"kernel": self._kernel, "model": asdict(self._model)}
        return describe_environment(Device("files", "another program", "numpy")) | {
            "arrays": "files",
            "seed": settings["seed"],
            "cases": len(self.manifest.entries),
            "settings": settings,
        }

    def _result(self, entry: Entry) -> Result:
        operator, call = entry.operator, self.manifest.call(entry)
        blank = pending(operator, entry.case)
        try:
            outputs = self._read(entry, call)
        except (Violation, NotImplementedError) as error:
            result = from_exception(blank, error)
            self.unusable += [result.detail] * result.failed
            return replace(result, status=ERROR) if result.reason == MISSING else result
        output: Any = outputs if len(outputs) > 1 else outputs[0]
        result = judge(blank, operator, call, output, self._model)
        result = Matcher().marked(result, operator, call, output)
        if result.mismatch is None:
            return result
        evidence = Evidence(
            operator, call, outputs, self._model, result.mismatch.wrong, is_one_of_many=True
        )
        return replace(
            result,
            detail=f"in {PurePosixPath(entry.outputs[0]).with_suffix('')}",
            cause=evidence.cause() if call.elements <= _LARGEST_DIAGNOSED else "",
        )

    def _read(self, entry: Entry, call: Call) -> Arrays:
        folder = self._outputs or self.manifest.path.parent
        names = [PurePosixPath(name).name if self._outputs else name for name in entry.outputs]
        specs = entry.operator.output_specs(call)
        return tuple(read_output(folder, name, spec) for name, spec in zip(names, specs))

    def saved(self, failure: Result) -> SavedCase:
        """The kernel is out of reach, so the case cannot be shrunk."""
        entry = self.manifest.entries[failure.id]
        call = self.manifest.call(entry)
        outputs = self._read(entry, call) if failure.mismatch else ()
        saved = SavedCase(failure, call, outputs, self._model, self._kernel, "numpy")
        return replace(saved, reproducer=recorded_script(entry.operator, saved))
