"""The audit of an .onnx or a .tflite file."""

from pathlib import Path

from jaxval.bounds.model import Model
from jaxval.cases.saved import SavedCase
from jaxval.core.result import Result
from jaxval.frontends.models import target_for
from jaxval.frontends.models.feeds import Given
from jaxval.report.report import Audit
from jaxval.runner.known import KnownFailure
from jaxval.runner.model_audit import ModelAudit, Watch

# Each takes as long as judging a small model does.
_GROUPS_SHRUNK = 2


def audit_file(
    path: Path,
    target: str | None,
    inputs: Given,
    model: Model,
    known: tuple[KnownFailure, ...],
    seed: int = 0,
    watch: Watch = lambda layers, count: layers,
) -> Audit:
    run = ModelAudit(path, target_for(path, target), model, known, seed)
    run.run(inputs, watch)

    def unshrunk(failure: Result) -> SavedCase:
        return run.failures[failure.id].saved(failure, may_shrink=False)

    def shrunk(failure: Result) -> SavedCase:
        later = {group.leader.id for group in report.groups[_GROUPS_SHRUNK:]}
        return run.failures[failure.id].saved(failure, may_shrink=failure.id not in later)

    report = Audit(run.ledger.header, run.ledger.results(), shrunk, unshrunk)
    report.output = run.outputs
    return report
