"""Gone with the next change to copying.py."""

from typing import Any


class Tallies:
    def __init__(self) -> None:
        self.stages: dict[Any, Any] = {}
