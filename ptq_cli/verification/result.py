"""The result of a check, and the document that holds several."""

from collections.abc import Iterable
from typing import Any

from ptq_cli.base.errors import CheckError

Check = dict[str, Any]

_MOST_DETAILS = 50


def judged(name: str, problems: Iterable[str], if_none: str, notes: Iterable[str] = ()) -> Check:
    """A check that fails with the first of `problems`, or passes with the message `if_none`."""
    found, noted = list(dict.fromkeys(problems)), {"notes": list(notes)}
    if not found:
        return _check(name, "passed", if_none, []) | noted
    more = f" There are {len(found) - 1} more." if len(found) > 2 else " There is 1 more." if found[1:] else ""
    return _check(name, "failed", found[0] + more, found[1:_MOST_DETAILS]) | noted


def skipped(name: str, reason: str = "The release has to be whole first.") -> Check:
    return _check(name, "skipped", reason, [])


def gated(name: str, value: float, limit: float, passes: bool, message: str, worst: list[str]) -> Check:
    """The check of a `value` against a user's `limit`. `worst` has a line for each layer to blame, worst first."""
    blame = f" Worst: {'; '.join(worst[:3])}." if worst else ""
    check = _check(name, "passed", message, []) if passes else _check(name, "failed", message + blame, worst[3:10])
    return check | {"value": value, "limit": limit}


def _check(name: str, status: str, message: str, details: list[str]) -> Check:
    return {"name": name, "status": status, "message": message, "details": details}


def concluded(document: dict[str, Any], checks: list[Check]) -> dict[str, Any]:
    """Returns `document` with the checks and the verdict, or raises it in a CheckError if a check failed."""
    if notes := [note for check in checks for note in check.pop("notes", ())]:
        document = document | {"notes": notes + document["notes"]}
    failed = [check for check in checks if check["status"] == "failed"]
    document = document | {"passed": not failed, "checks": checks}
    if failed:
        others = f" Also failed: {', '.join(check['name'] for check in failed[1:])}." if failed[1:] else ""
        raise CheckError(f"{failed[0]['name']} failed: {failed[0]['message']}{others}", document)
    return document
