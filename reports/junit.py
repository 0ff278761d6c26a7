"""JUnit XML: a test case for each check. One that could not be made is an error, since CI shows a skip as green."""

from xml.etree import ElementTree

from convcheck.results import Check, Report, Suite
from convcheck.text import printable

from .figures import findings


def render(result: Report | Suite) -> str:
    root = ElementTree.Element("testsuites", name="convcheck")
    models = (
        [(result.model, result, "")]
        if isinstance(result, Report)
        else [(e.name, e.report, e.error) for e in result.entries]
    )
    for name, report, error in models:
        suite = ElementTree.SubElement(root, "testsuite", name=printable(name))
        for check in report.checks if report else [Check("model", "crashed", error or "it has not run")]:
            _add_case(suite, printable(name), check)
        if report and report.baseline:
            worse = report.baseline.worse
            _add_case(suite, printable(name), Check("baseline", "fail" if worse else "pass", "; ".join(worse)))
    for element in (root, *root):
        counts = {
            key: len(element.findall(f".//{tag}"))
            for key, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error"))
        }
        element.attrib |= {key: str(count) for key, count in counts.items()}
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _add_case(suite: ElementTree.Element, model: str, check: Check) -> None:
    case = ElementTree.SubElement(
        suite, "testcase", classname=model, name=printable(check.name), time=f"{sum(check.durations_s.values()):.3f}"
    )
    details = "\n".join(map(printable, [check.message, *findings(check), *check.notes]))
    if check.passed:
        ElementTree.SubElement(case, "system-out").text = details
    else:
        kind = "failure" if check.status == "fail" else "error"
        ElementTree.SubElement(case, kind, type=check.status, message=printable(check.message)).text = details
