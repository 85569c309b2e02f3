"""The result of a check, and the document that holds several."""

from collections.abc import Iterable
from typing import Any

from ptq_cli.base.errors import CheckError

Check = dict[str, Any]

_MOST_DETAILS = 50


def judged(name: str, problems: Iterable[str], if_none: str) -> Check:
    found = list(dict.fromkeys(problems))
    if not found:
        return {"name": name, "status": "passed", "message": if_none, "details": []}
    more = f" There are {len(found) - 1} more." if len(found) > 2 else " There is 1 more." if found[1:] else ""
    return {"name": name, "status": "failed", "message": found[0] + more, "details": found[1:_MOST_DETAILS]}


def skipped(name: str, reason: str) -> Check:
    return {"name": name, "status": "skipped", "message": reason, "details": []}


def gated(name: str, value: float, limit: float, passes: bool, message: str, worst: list[str]) -> Check:
    """`worst` has a line for each of the layers that are most to blame."""
    blame = f" Worst: {'; '.join(worst[:3])}." if worst and not passes else ""
    details = [] if passes else worst[3:10]
    status = "passed" if passes else "failed"
    return {
        "name": name,
        "status": status,
        "message": message + blame,
        "details": details,
        "value": value,
        "limit": limit,
    }


def concluded(document: dict[str, Any], checks: list[Check]) -> dict[str, Any]:
    """Raises CheckError, with the document, if a check failed."""
    failed = [check for check in checks if check["status"] == "failed"]
    document = document | {"passed": not failed, "checks": checks}
    if failed:
        others = f" Also failed: {', '.join(check['name'] for check in failed[1:])}." if failed[1:] else ""
        raise CheckError(f"{failed[0]['name']} failed: {failed[0]['message']}{others}", document)
    return document
