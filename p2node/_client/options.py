"""A connection's options. The node acts on them; a client only checks them and sends them with each statement."""

from elements.values import Row
from p2node._errors import ProgrammingError

# The first choice is the default.
CHOICES = {
    "strategy": ("auto", "central", "distributed", "tree", "broadcast", "rehash", "lookup", "semijoin"),
    "missed": ("warn", "error"),
    "reads": ("current", "stale"),
}


class Options:
    def __init__(self, /, **values: str) -> None:
        self._values = {name: choices[0] for name, choices in CHOICES.items()}
        self.pairs: Row = ()  # [Name, Value] for each that is not at its default.
        for name, value in values.items():
            self[name] = value

    def __getitem__(self, name: str) -> str:
        return self._values[name]

    def __setitem__(self, name: str, value: str) -> None:
        if name not in CHOICES:
            raise ProgrammingError(f"a connection has no option {name!r}; its options are {', '.join(CHOICES)}")
        if not isinstance(value, str) or value not in CHOICES[name]:
            raise ProgrammingError(f"{name} must be one of {', '.join(map(repr, CHOICES[name]))}, not {value!r:.80}")
        self._values[name] = CHOICES[name][CHOICES[name].index(value)]  # Plain text, even for a StrEnum.
        self.pairs = tuple(pair for pair in self._values.items() if pair[1] != CHOICES[pair[0]][0])
