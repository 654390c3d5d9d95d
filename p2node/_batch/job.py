"""The way in which a user writes a batch job."""

import inspect
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from hashlib import sha256
from typing import Any, TypeVar

from dbops.jobs.code import JOBS, Code, Step
from p2node._batch import inputs
from p2node._batch.results import Destination
from p2node._batch.runner import Runner, Summary
from p2node._client.connection import Connection
from p2node._errors import ProgrammingError, error_named
from p2node._loading.records import Options

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Job:
    """A chain of steps. Making one registers it in this process, in place of any other of that name."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise ProgrammingError("a job needs a name")
        self.name = name
        self._code = JOBS[name] = Code(error_named, _is_ctrl_c)

    def step(
        self, table: str | None = None, key: str | Sequence[str] = (), grouped: bool = False
    ) -> Callable[[_Function], _Function]:
        """Add `function(tx, records)` as the next step. It runs where `table` has the value of each record's `key`.

        Without a table it is a map. With `grouped`, each call has all the records of one key.
        """
        if callable(table):  # Written without parentheses.
            return self.step()(table)
        fields = (key,) if isinstance(key, str) else tuple(key or ())
        if not all(isinstance(each, str) for each in (*fields, table or "")):
            raise ProgrammingError("a step's table is a name, and its key is the name of a field, or a list of those")
        if (table or grouped) and not fields:
            raise ProgrammingError(f"a step {'with a table' if table else 'that is grouped'} needs a key")

        def add(function: _Function) -> _Function:
            code, name = self._code, getattr(function, "__name__", f"step{len(self._code.steps) + 1}")
            if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
                raise ProgrammingError(f"the step {name} cannot be async")
            code.steps.append(Step(name, table or None, fields, bool(grouped)))
            code.functions.append(function)
            code.digest = sha256(f"{code.digest} {code.steps} {_source_of(function)}".encode()).hexdigest()[:12]
            return function

        return add

    def run(
        self,
        db: Connection,
        records: str | os.PathLike[str] | Iterable[Mapping[str, Any]] | None = None,
        *,
        run: str,
        query: str | None = None,
        output: Destination | None = None,
        rejects: Destination | None = None,
        sheet: str | None = None,
        raw: bool = False,
    ) -> Summary:
        """Run or resume the job on a file, on dicts, or on the rows of a query. The nodes must have loaded it.

        `output` and `rejects` are each a path, or a list to add to. `sheet` chooses one of a workbook's.
        With `raw`, text in CSV that looks like a formula neither gains nor loses an apostrophe.
        """
        if (records is None) == (query is None):
            raise ProgrammingError("give a job either records or a query")
        if isinstance(records, str | os.PathLike):
            source = inputs.from_files([os.fspath(records)], Options(sheet=sheet, raw=raw))
        else:
            source = inputs.from_query(db, query or "") if records is None else inputs.from_records(records)
        return Runner(db, self.name, run, output, rejects, raw=raw).run(source, self._code.digest)


def _is_ctrl_c(error: BaseException) -> bool:
    """Only a simulation runs steps on the thread that gets signals."""
    return isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread()


def _source_of(function: Callable[..., Any]) -> str:
    """All of its file, since it may call anything there. The file's place does not count."""
    try:
        with open(inspect.getfile(function), encoding="utf-8", errors="replace") as file:
            return file.read()
    except (OSError, TypeError):
        return ""
