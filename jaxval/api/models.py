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
    failures = run.failures

    def unshrunk(failure: Result) -> SavedCase:
        return failures[failure.id].saved(failure, may_shrink=False)

    report = Audit(
        run.ledger.header,
        run.ledger.results(),
        lambda failure: failures[failure.id].saved(failure),
        unshrunk,
    )
    report.output = run.outputs
    return report
