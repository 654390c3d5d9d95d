"""Gathers an attempt's progress into a few reports a second. A short statement makes none."""

_PERIOD_S = 0.25
_LEAST_PER_TIMEOUT = 10


class Meter:
    def __init__(self, now: float, timeout_s: float) -> None:
        self._reported_at, self._timeout_s = now, timeout_s
        self._unreported: dict[str, int] = {}

    def add(self, phase: str, rows: int, now: float) -> list[tuple[str, int]]:
        """The rows to report now for each phase. The present one is last."""
        self._unreported[phase] = self._unreported.pop(phase, 0) + rows
        if now - self._reported_at < min(_PERIOD_S, self._timeout_s / _LEAST_PER_TIMEOUT):
            return []
        report, self._unreported, self._reported_at = list(self._unreported.items()), {}, now
        return report
