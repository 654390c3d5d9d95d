"""The check of the hosts' history finds what it is there to find."""

import pytest

from tests.soak.bank import ACCOUNTS, OPENING, TOTAL, Operation, check_history

TAG = "a0000000"
BEFORE, AFTER = [(0, 0, "", OPENING), (1, 0, "", OPENING)], [(0, 1, TAG, OPENING - 5), (1, 1, TAG, OPENING + 5)]


def check(outcome="done", stored=AFTER, receipts=(TAG,), seen=AFTER, read_at=3, total=TOTAL):
    """One transfer from time 1 to 2, and one read."""
    transfer = Operation(TAG, 1, 2, outcome, {0: -5, 1: 5}, has_receipt=True, seen=AFTER)
    read = Operation("x0000000", read_at, read_at + 0.1, "done", seen=seen, total=total)
    accounts = dict.fromkeys(range(ACCOUNTS), (OPENING, "")) | {k: (balance, tags) for k, _, tags, balance in stored}
    check_history([transfer, read], accounts, set(receipts))


@pytest.mark.parametrize(
    "history",
    [
        {},
        {"seen": BEFORE, "read_at": 1.5},
        {"outcome": "unknown", "seen": BEFORE},
        {"outcome": "unknown", "stored": BEFORE, "receipts": (), "seen": BEFORE},
    ],
)
def test_a_correct_history_passes(history):
    check(**history)


@pytest.mark.parametrize(
    ("history", "finding"),
    [
        ({"stored": BEFORE, "receipts": (), "seen": BEFORE}, "took effect"),
        ({"receipts": ()}, "took effect"),
        ({"outcome": "failed"}, "took effect"),
        ({"outcome": "unknown", "stored": AFTER[:1]}, "took effect"),
        ({"stored": [(0, 2, TAG * 2, OPENING - 10), (1, 2, TAG * 2, OPENING + 10)]}, "took effect"),
        ({"receipts": (TAG, "other")}, "nobody wrote"),
        ({"stored": [AFTER[0], (1, 1, TAG, OPENING)]}, "balance differs"),
        ({"total": TOTAL - 5}, "wrong total"),
        ({"outcome": "failed", "stored": BEFORE, "receipts": ()}, "never was"),
        ({"seen": BEFORE}, "cycle"),
        ({"read_at": 0}, "cycle"),
        ({"seen": [BEFORE[0], AFTER[1]], "read_at": 1.5}, "cycle"),
    ],
)
def test_an_anomaly_is_found(history, finding):
    with pytest.raises(AssertionError, match=finding):
        check(**history)
