"""Queue: push in, pull out. Holds the events of a round, first in, first out.

The step's limit on derivations bounds it.
"""

from collections import deque

from elements.graph import Element, Port
from elements.values import Row


class Queue(Element):
    output = Port.PULL

    def __init__(self, events: deque[tuple[str, Row]]) -> None:
        self._events = events

    def process(self, event: tuple[str, Row]) -> None:
        self._events.append(event)

    def pull(self) -> tuple[str, Row] | None:
        if not self._events:
            return None
        self.emitted += 1
        return self._events.popleft()
