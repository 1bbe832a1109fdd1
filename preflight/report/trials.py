"""What the experiments found, as rows of the text verdict."""

from preflight.report.model import Finding, Report


def experiment_rows(report: Report, finding: Finding) -> dict[str, list[str]]:
    """Lines by label, printed under the finding. A label has at most 8 characters."""
    return {}
