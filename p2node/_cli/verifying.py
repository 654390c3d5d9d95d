"""`status --verify`: has every fragment's replicas compared, and says what was found."""

from collections.abc import Iterator
from itertools import compress
from typing import Any

from elements.values import Row, Value
from p2node._client.connection import Connection
from p2node._errors import OperationalError
from p2node._terminal import counted

_AT_ONCE = 8  # Each holds a snapshot on its nodes.
_GRACE_S = 10  # The node's own deadlines come first, and say more.
_FRAGMENTS = "SELECT fragment, contents, nodes, 2 * live > voters FROM p2_fragments ORDER BY fragment"


def verify(db: Connection, timeout_s: float) -> dict[str, Any]:
    fragments = db.execute(_FRAGMENTS).fetchall()
    results = dict(_compare(db, [number for number, *_, has_majority in fragments if has_majority], timeout_s))
    report: dict[str, Any] = {"agree": 0, "differ": [], "not_compared": []}
    for number, contents, nodes, has_majority in fragments:
        if (result := results.get(number)) == "gone":
            continue
        fragment = {"fragment": number, "contents": contents}
        if result is None:
            cause = "no leader answered in time" if has_majority else "most of its copies are out of reach"
            report["not_compared"].append(fragment | {"nodes": nodes.split(", "), "cause": cause})
            continue
        index, findings = result[0], [(node or "a lost node", finding) for node, finding in result[1]]
        missing = [(node, finding) for node, finding in findings if isinstance(finding, str)]
        report["not_compared"] += [fragment | {"nodes": [node], "cause": cause} for node, cause in missing]
        if len(sides := _sides([each for each in findings if each not in missing])) > 1:
            report["differ"].append(fragment | {"index": index, "sides": sides})
        elif not missing:
            report["agree"] += 1
    return report


def _compare(db: Connection, numbers: list[int], timeout_s: float) -> Iterator[tuple[int, Value]]:
    for turn in range(len(numbers) + _AT_ONCE):
        if turn >= _AT_ONCE:
            try:
                yield db.receive(timeout_s + _GRACE_S).fields[1:]
            except TimeoutError:
                raise OperationalError(f"{db.node} stopped answering while it compared the replicas") from None
        if turn < len(numbers):
            db.send("p2Verify", db.node, db.address, numbers[turn], numbers[turn], timeout_s)


def _sides(findings: list[tuple[str, Row]]) -> list[list[str]]:
    """The nodes that agree with each other, the most first. A table that one of them has dropped does not count."""
    counts = [None not in column for column in zip(*(digests for _, digests in findings), strict=True)]
    sides: dict[Row, list[str]] = {}
    for node, digests in findings:
        sides.setdefault(tuple(compress(digests, counts)), []).append(node)
    return sorted(sides.values(), key=len, reverse=True)


def describe(report: dict[str, Any]) -> str:
    lines = [f"verified: the replicas of {counted(report['agree'], 'fragment')} agree"]
    for each in report["differ"]:
        first, *others = map(" and ".join, each["sides"])
        difference = f"{', '.join(others)} {'differs' if len(each['sides'][1]) == len(others) == 1 else 'differ'}"
        lines.append(f"{_name(each)}: {difference} from {first} at log index {each['index']}")
    for each in report["not_compared"]:
        lines.append(f"{_name(each)}: could not compare {', '.join(each['nodes'])}: {each['cause']}")
    return "\n".join(lines)


def _name(fragment: dict[str, Any]) -> str:
    return f"fragment {fragment['fragment']} of {fragment['contents']}"


def require_agreement(report: dict[str, Any]) -> None:
    if report["differ"]:
        raise OperationalError("some replicas differ")
    if report["not_compared"]:
        raise OperationalError("some replicas could not be compared")
