"""What the node knows, and what the cluster last said. Everyone who looks shares one recent answer to each question."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import trio

from dbops.model.catalog import Catalog, read_catalog
from elements.errors import Error
from elements.runtime.node import Node
from elements.values import Row
from p2node._network.driver import Driver
from p2node._network.local_client import LocalConnection

NAME = "status-page"  # In its reply address.
FRESH_S = 2.0
PATIENCE_S = 2.0  # How long a request waits for the cluster. The question itself stays open.
_COUNTING_REST = 5  # Counting rows reads every table, so it rests this many times as long as it took.
_LONGEST_REST_S = 60.0

QUESTIONS = {
    "p2_nodes": "SELECT id, address, state FROM p2_nodes",
    "p2_cluster": "SELECT settled FROM p2_cluster",
    "p2_replicas": 'SELECT table_name, fragment, node, role, "rows", heat FROM p2_replicas',
    "p2_moves": "SELECT table_name, kind, fragment, source, target FROM p2_moves ORDER BY 1, 3",
    "p2_queries": f"""SELECT sql, node, seconds, attempts FROM p2_queries
                      WHERE client IS NOT node || '/{NAME}' ORDER BY seconds DESC""",
    "p2_streams": "SELECT sql, node, runs, subscribers FROM p2_streams ORDER BY subscribers DESC, sql",
}


class Answer(NamedTuple):
    rows: Sequence[Row] | None = None  # None if there is no answer.
    age_s: float = 0.0
    problem: str = ""  # Why there is none, or no newer one.
    waited_s: float = 0.0  # For a newer one.


@dataclass(frozen=True)
class Reading:
    node: Node | None = None  # None while it waits to join.
    clients: int = 0
    catalog: Catalog | None = None  # This node's copy.
    answers: dict[str, Answer] = field(default_factory=dict)  # Empty without the database.

    def rows(self, table: str) -> Sequence[Row] | None:
        return self.answers.get(table, Answer()).rows


class Question:
    """At most one is ever under way, and none unless somebody looks."""

    def __init__(self, sql: str, rest: float = 0) -> None:
        self._sql, self._rest = sql, rest
        self._rows: list[Row] | None = None
        self._failure = ""
        self._asked_at = self._answered_at = self._fresh_until = -math.inf
        self._answered = trio.Event()
        self._answered.set()

    def renew(self, nursery: trio.Nursery, client: LocalConnection) -> None:
        if self._answered.is_set() and trio.current_time() >= self._fresh_until:
            self._asked_at, self._answered = trio.current_time(), trio.Event()
            nursery.start_soon(self._ask, client)

    async def _ask(self, client: LocalConnection) -> None:
        try:
            self._rows, self._failure = await client.query(self._sql), ""
        except Error as error:
            self._rows, self._failure = None, str(error)
        now = self._answered_at = trio.current_time()
        self._fresh_until = now + max(FRESH_S, min(self._rest * (now - self._asked_at), _LONGEST_REST_S))
        self._answered.set()

    async def wait(self) -> None:
        with trio.move_on_at(self._asked_at + PATIENCE_S):
            await self._answered.wait()

    def answer(self) -> Answer:
        now = trio.current_time()
        if self._answered.is_set():
            return Answer(self._rows, now - self._answered_at, self._failure)
        waited_s = now - self._asked_at
        return Answer(self._rows, now - self._answered_at, self._failure or f"no answer for {waited_s:.0f} s", waited_s)


class Readings:
    def __init__(self, nursery: trio.Nursery, driver: Callable[[], Driver | None]) -> None:
        self._nursery, self._driver = nursery, driver
        self._client: LocalConnection | None = None
        self._questions = {
            table: Question(sql, _COUNTING_REST if table == "p2_replicas" else 0) for table, sql in QUESTIONS.items()
        }

    async def read(self, tables: Collection[str]) -> Reading:
        """Returns within PATIENCE_S."""
        if not (driver := self._driver()):
            return Reading()
        questions = {table: self._questions[table] for table in tables} if catalog_of(driver.node) else {}
        self._client = self._client or LocalConnection(driver, None, own_name=NAME)
        for question in questions.values():
            question.renew(self._nursery, self._client)
        for question in questions.values():
            await question.wait()
        answers = {table: question.answer() for table, question in questions.items()}
        return Reading(driver.node, len(driver.sessions), catalog_of(driver.node), answers)


def catalog_of(node: Node) -> Catalog | None:
    rows = node.table("db::catalog") if "db::catalog" in node.program.relations else []
    return read_catalog(rows[0][2]) if rows else None
