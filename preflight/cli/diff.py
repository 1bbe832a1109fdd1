"""`preflight diff`: why does it work there and not here?"""

import json
import sys
from pathlib import Path

from preflight.cli.parser import Parser
from preflight.report import diff, files

_EPILOG = "The exit code is 1 if the reports differ in something that can matter, 0 if not, 2 if one cannot be read."


def main(arguments: list[str]) -> int:
    parser = Parser("preflight diff", "Compares two saved reports, leaving out what always differs.", epilog=_EPILOG)
    parser.add_argument("a", metavar="A", type=Path, help="a report.json, or the folder that holds it")
    parser.add_argument("b", metavar="B", type=Path, help="another")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--anonymize", action="store_true", help="replace host names, addresses, users and home paths")
    options = parser.parse_args(arguments)

    a, b = files.load(options.a), files.load(options.b)
    labels = (str(options.a), str(options.b))
    if options.anonymize:
        from preflight.report.anonymize import anonymize_together

        a, b = anonymize_together([a, b])
        labels = ("the first report", "the second report")  # a path can name its owner
    differences = diff.compare(a, b)
    matters = any(difference.matters for difference in differences)
    if options.json:
        sys.stdout.write(json.dumps({"matters": matters, "differences": files.plain(differences)}, indent=1) + "\n")
    else:
        sys.stdout.write(diff.render(a, b, differences, labels))
    return int(matters)
