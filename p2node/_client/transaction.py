"""A transaction, as far as its client knows."""

from dbops.model.names import fold
from dbops.syntax.statement import Parsed, parse
from elements.errors import Error
from p2node._client.statement import Statement
from p2node._errors import OutcomeUnknown, Unavailable

ROLLED_BACK = "the transaction was rolled back"


class Transaction:
    id = 0  # Until its first step is sent.
    step: Statement | None = None  # The latest.
    error: Error | None = None  # Why it ended, if not because the client said so.
    is_reported = False  # A caller has been given the error.

    def __init__(self, *, is_managed: bool = False, previous_id: int = 0, is_savepoint: bool = False) -> None:
        self.is_managed, self.previous_id = is_managed, previous_id  # As for `transact`.
        self.is_savepoint = is_savepoint  # SAVEPOINT began it. Only then does it keep their names.
        self.savepoints: list[str] = []

    @property
    def ending(self) -> str:
        """COMMIT or ROLLBACK, once one has succeeded."""
        step = self.step
        return step.verb if step and step.is_ending and step.is_done and not step.error else ""

    @property
    def is_over(self) -> bool:
        """Whether the connection leaves it, now that a step has returned."""
        if not self.is_reported:
            return bool(self.ending)
        # The rest of a function that swallowed the error must not run outside its transaction.
        return not self.is_managed or bool(self.step and self.step.is_ending)

    def add(self, step: Statement) -> None:
        self.step, step.transaction, step.is_first = step, self, not self.id
        step.is_streamed = False
        if self.savepoints and step.verb == "SAVEPOINT" and self._releases_all(parse(str(step.sql))):
            step.sql = step.verb = "COMMIT"
        step.may_write = step.verb == "COMMIT"  # No other step has a lasting effect.

    def _releases_all(self, parsed: Parsed) -> bool:
        is_release = [word.key for word in parsed.words[:-1]] in (["release"], ["release", "savepoint"])
        return is_release and not self._depth_of(fold(parsed.savepoint))

    def _depth_of(self, name: str) -> int:
        return max((at for at, each in enumerate(self.savepoints) if each == name), default=-1)

    def follow_savepoints(self, step: Statement) -> None:
        if self.is_savepoint and step.verb == "SAVEPOINT" and not step.error:
            name = fold((parsed := parse(str(step.sql))).savepoint)
            if parsed.verb == "SAVEPOINT":
                self.savepoints.append(name)
            else:
                del self.savepoints[self._depth_of(name) + (parsed.verb == "ROLLBACK") :]

    def answer_unsent(self, step: Statement) -> None:
        """Finish the step here, if the node has nothing to say about it."""
        if self.error:
            self.is_reported = True
            step.fail(type(self.error)(*self.error.args))  # A copy, since several tasks may raise it.
        elif step.is_ending and not self.id:
            step.is_done = True

    def fail(self, error: Error) -> None:
        """The first cause stands."""
        if self.error or self.ending:
            return
        is_told = isinstance(error, OutcomeUnknown) or "rolled back" in str(error)
        self.error = error if is_told else type(error)(f"{error}; {ROLLED_BACK}")
        if self.step and not self.step.is_done:
            self.answer_unsent(self.step)

    def lose(self, cause: str, *, was_sent: bool) -> None:
        """The connection broke. `was_sent` is whether the node may have a step that it has not answered."""
        step = self.step
        if step and step.is_first and not step.is_done:  # Nothing has been seen of it, so it can start afresh.
            self.id = 0
            step.lose(cause, was_sent=False)
        elif step and step.may_write and was_sent:
            self.fail(OutcomeUnknown(f"{cause}; the transaction may have committed"))
        else:
            self.fail(Unavailable(cause))
