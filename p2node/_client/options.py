"""A connection's options. The client acts on `direct`. It checks the others, and sends them with each statement."""

from elements.values import Row
from p2node._errors import ProgrammingError

# The first choice is the default.
CHOICES = {
    "strategy": ("auto", "central", "distributed", "tree", "broadcast", "rehash", "lookup", "semijoin"),
    "missed": ("warn", "error"),
    "reads": ("current", "stale"),
    "direct": ("reads", "all", "none"),
}


class Options:
    def __init__(self, /, **values: str) -> None:
        self._values = {name: choices[0] for name, choices in CHOICES.items()}
        self.pairs: Row = ()  # [Name, Value] for each of the node's that is not at its default.
        for name, value in values.items():
            self[name] = value

    def __getitem__(self, name: str) -> str:
        return self._values[name]

    def may_go_direct(self, may_write: bool) -> bool:
        """Writes only on request: the loss of any leader, not only of the connection's node, leaves one in doubt."""
        return self._values["direct"] == "all" or (self._values["direct"] == "reads" and not may_write)

    def __setitem__(self, name: str, value: str) -> None:
        if name not in CHOICES:
            raise ProgrammingError(f"a connection has no option {name!r}; its options are {', '.join(CHOICES)}")
        if not isinstance(value, str) or value not in CHOICES[name]:
            raise ProgrammingError(f"{name} must be one of {', '.join(map(repr, CHOICES[name]))}, not {value!r:.80}")
        self._values[name] = CHOICES[name][CHOICES[name].index(value)]  # Plain text, even for a StrEnum.
        self.pairs = tuple((n, v) for n, v in self._values.items() if v != CHOICES[n][0] and n != "direct")
