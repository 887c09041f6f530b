"""A run as JUnit XML, a result at a time."""

from collections.abc import Iterable, Iterator
from xml.sax.saxutils import escape, quoteattr

from jaxval.core.result import ERROR, FAIL, IMPRECISE, PASS, Result
from jaxval.report.summary import Summary
from jaxval.report.text import heading, printable, verdict

_FAILURES_TOLD = 1000
"""The later ones get a line each, since CI services refuse huge files."""
_TAGS = {FAIL: "failure", ERROR: "error"}


def document(summary: Summary, results: Iterable[Result]) -> Iterator[str]:
    header, counts = summary.header, summary.total.counts
    # A run can be bad with no case to blame. CI must not show that as green.
    is_blameless = not (summary.grounds.ok or summary.grounds.failed)
    totals = _attributes(
        name=heading(header).partition("\n")[0],
        tests=counts.total() + is_blameless,
        failures=counts[FAIL],
        errors=counts[ERROR] + is_blameless,
        skipped=counts.total() - counts[PASS] - counts[FAIL] - counts[ERROR],
    )
    yield '<?xml version="1.0" encoding="utf-8"?>\n'
    yield f"<testsuites>\n<testsuite{totals}>\n<properties>\n"
    facts = {"device": header["device"]["name"], "seed": header.get("seed"), **header["versions"]}
    facts |= {"verdict": summary.verdict} | (
        {"needs": summary.need.keywords} if summary.need else {}
    )
    for name, value in facts.items():
        yield f"<property{_attributes(name=name, value=value)}/>\n"
    yield "</properties>\n"
    failures = 0
    for result in results:
        failures += result.failed
        yield _test_case(summary.causes.vetted(result), whole=failures <= _FAILURES_TOLD)
    if is_blameless:
        error = f"<error{_attributes(message=summary.last_line)}/>"
        yield f'<testcase classname="jaxval" name="verdict">{error}</testcase>\n'
    yield f"<system-out>{escape(printable(verdict(summary)))}</system-out>\n"
    yield "</testsuite>\n</testsuites>\n"


def _test_case(result: Result, whole: bool) -> str:
    names = _attributes(classname=f"jaxval.{result.op}.{result.dtype}", name=result.id)
    start = f"<testcase{names}"
    if result.status == PASS:
        return start + "/>\n"
    if not result.failed:
        why = result.message.rpartition("\n")[2]
        return f"{start}><skipped{_attributes(message=f'{result.status}: {why}')}/></testcase>\n"
    kind = IMPRECISE if result.needs else result.reason
    tag, message = _TAGS[result.status], ": ".join(filter(None, [kind, result.cause]))
    body = escape(printable(result.message)) if whole else ""
    attributes = _attributes(type=kind, message=message)
    return f"{start}><{tag}{attributes}>{body}</{tag}></testcase>\n"


def _attributes(**values: object) -> str:
    return "".join(f" {name}={quoteattr(printable(str(value)))}" for name, value in values.items())
