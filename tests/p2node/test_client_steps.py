"""The client's side of transactions, against a node that says what the test tells it to."""

from collections import deque

import msgpack
import pytest

import p2node
from p2node import Fact

WRITE = "UPDATE t SET v = 1"
BREAK = p2node.OperationalError("the connection broke")


class Scripted:
    """A channel. Each request takes the next of `answers`, which maps T and Id to replies, or else succeeds."""

    node, address, cluster_id, time = "a", "a/1", "c", 0.0

    def __init__(self):
        self.sent, self.inbox, self.answers = [], deque(), deque()

    def send(self, fact):
        self.sent.append(fact)
        if fact.name in ("p2Step", "p2Execute"):
            ids = fact.fields[2:4] if fact.name == "p2Step" else (None, fact.fields[2])
            self.inbox += (self.answers.popleft() if self.answers else done)(*ids)

    def receive(self, timeout_s):
        if not self.inbox:
            raise TimeoutError
        if isinstance(item := self.inbox.popleft(), BaseException):
            raise item
        return Fact(item[0], (self.address, *item[1:]))

    def is_quiet(self):
        return not self.inbox

    def abort(self):
        self.inbox.clear()

    close = abort

    def dial(self, node, timeout_s):
        return self

    def now(self):
        return self.time

    def sleep(self, seconds):
        self.time += seconds

    def story(self):
        """Each tuple as its text, if it has one, or its name. A first step is starred, and a lone statement is bare."""
        return [
            f"{'*' if fields[-1] else '+'}{fields[4]}" if name == "p2Step" else fields[3] if fields[3:] else name
            for name, fields in ((fact.name, fact.fields) for fact in self.sent)
        ]


def done(_, step):
    return [("p2Done", step, 1, None, (), (), ())]


def wounded(transaction, _=None):
    return [("p2Failed", transaction, "Conflict", "wounded")] * 2


def refused(_, step):
    return [("p2Failed", step, "IntegrityError", "no")]


def broken(*_):
    return [BREAK]


@pytest.fixture
def node():
    return Scripted()


@pytest.fixture
def db(node):
    return p2node.Connection(node)


def test_a_failed_write_leaves_its_transaction_open_and_a_failed_begin_does_not(node, db):
    node.answers += refused, refused
    for sql, is_open in ("BEGIN NONSENSE", False), (WRITE, True):
        with pytest.raises(p2node.IntegrityError, match=r"^no$"):
            db.execute(sql)
        assert db.in_transaction == is_open
    db.commit()
    assert node.story() == ["*BEGIN NONSENSE", "p2Cancel", f"*{WRITE}", "+COMMIT"]


@pytest.mark.parametrize(
    "use", [lambda db: db.execute("SELECT 1"), lambda db: db.commit(), lambda db: db.__exit__(*[None] * 3)]
)
def test_the_end_of_a_transaction_is_raised_once(node, db, use):
    db.execute(WRITE)
    node.inbox += wounded(node.sent[0].fields[2])
    with pytest.raises(p2node.Conflict, match=r"^wounded; the transaction was rolled back$"):
        use(db)
    assert not db.in_transaction


@pytest.mark.parametrize("answer", [wounded, broken, refused])
def test_rollback_never_raises(node, db, answer):
    node.answers += done, answer
    db.execute(WRITE)
    db.rollback()
    assert not db.in_transaction and db.execute(WRITE).rowcount == 1


def test_only_a_first_step_is_sent_again(node, db):
    node.answers += broken, done, broken, done, broken
    db.execute(WRITE)
    with pytest.raises(p2node.Unavailable, match="broke; the transaction was rolled back"):
        db.execute("SELECT 1")
    db.execute("BEGIN")
    with pytest.raises(p2node.OutcomeUnknown, match=r"may have committed$"):
        db.commit()
    db.execute("BEGIN")
    node.inbox.append(BREAK)
    with pytest.raises(p2node.Unavailable):
        db.commit()
    assert node.story() == [f"*{WRITE}", f"*{WRITE}", "+SELECT 1", "*BEGIN", "+COMMIT", "*BEGIN"]


def test_a_result_starts_afresh_and_every_batch_is_answered(node, db):
    def twice(transaction, step):
        for value in 1, 2:
            yield from [("p2Columns", step, ("v",)), ("p2Rows", step, msgpack.packb([[value]]))]
        yield from done(transaction, step)

    node.answers += done, twice, twice
    db.execute("BEGIN")
    assert db.execute("SELECT v").fetchall() == [(2,)]
    db.execute("SELECT v").close()
    assert node.story() == ["*BEGIN", *["+SELECT v", "p2More", "p2More"] * 2]
    assert len({fact.fields[2] for fact in node.sent}) == 1


def test_a_commit_after_ctrl_c_does_not_pretend(node, db):
    node.answers += done, lambda *_: [KeyboardInterrupt()]
    db.execute(WRITE)
    with pytest.raises(KeyboardInterrupt):
        db.execute(WRITE)
    with pytest.raises(p2node.Unavailable, match="interrupted; the transaction was rolled back"):
        db.commit()
    assert node.story()[2:] == ["p2Cancel"]


def test_transact_keeps_its_age_and_its_function_inside(node, db):
    def function(db):
        try:
            db.execute("SELECT 1")
        except p2node.Conflict:
            db.execute(WRITE)
        return 7

    node.answers += wounded, done, wounded
    assert db.transact(function) == 7 and db.transact(lambda db: 8) == 8
    assert node.story() == ["*SELECT 1", "*SELECT 1", "+COMMIT", "*SELECT 1", "+COMMIT"]
    first, second, third = (fact.fields for fact in node.sent if fact.fields[-1])
    assert [dict(each[8]).get("again") for each in (first, second, third)] == [None, first[2], second[2]]


def test_transact_gives_up_at_the_timeout(node, db):
    node.answers += [wounded] * 1000
    with pytest.raises(p2node.Conflict):
        db.transact(lambda db: db.execute(WRITE))
    assert 29 < node.time < 30 and not db.in_transaction


def test_transact_never_repeats_what_its_function_committed(node, db):
    node.answers += done, done, wounded
    with pytest.raises(p2node.Conflict):
        db.transact(lambda db: (db.execute(WRITE), db.commit(), db.execute(WRITE)))


def test_a_program_is_one_request(node, db):
    answer = msgpack.packb([[["v"], [[1]], -1, None], [None, [], 1, 5], [None, [], 2, 6]])
    node.answers += lambda _, step: [("p2Rows", step, answer), *done(_, step)], broken
    cursors = db.execute_program(["a", ("b", [1]), ("c :v", [{"v": 2}, {"v": 3}])])
    assert [(each.fetchall(), each.rowcount, each.lastrowid) for each in cursors] == [
        ([(1,)], -1, None),
        ([], 1, 5),
        ([], 2, None),
    ]
    assert msgpack.unpackb(node.sent[0].fields[4]) == [[[[]], False], [[[1]], False], [[{"v": 2}, {"v": 3}], True]]
    with pytest.raises(p2node.OutcomeUnknown):
        db.execute_program(["SELECT 1"])
    assert db.execute_program([]) == [] and node.story() == [("a", "b", "c :v"), ("SELECT 1",)]


@pytest.mark.parametrize("program", ["SELECT 1", None, [1], [("SELECT 1",)], [(1, ())], [("SELECT ?", 1)]])
def test_a_malformed_program_is_refused(db, program):
    with pytest.raises(p2node.ProgrammingError):
        db.execute_program(program)
