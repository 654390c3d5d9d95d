"""How far a long statement has got, and the kind of timeout that this starts anew."""

from typing import NamedTuple


class Progress(NamedTuple):
    phase: str  # Such as "writing".
    rows: int  # That are through it.


class Patience(float):
    """A timeout that nobody chose. It bounds each wait for a statement's progress, where a plain one bounds it all."""


DEFAULT_TIMEOUT_S: float = Patience(30)
