"""The timers that rules ask for: `periodic` and `sys::after`."""

from elements.program import Periodic, Program, Rule
from elements.runtime.timers import Timers
from elements.runtime.workspace import Workspace
from elements.values import Value

SHORTEST_DELAY_S = 1e-6  # So that a timer which sets itself cannot stop a simulation's clock.
_LONGEST_DELAY_S = 1e15


class Schedule:
    """Outlives a change of program, so that installing rules does not restart the other rules' timers."""

    __slots__ = "_timers", "workspace"
    workspace: Workspace

    def __init__(self, timers: Timers) -> None:
        self._timers = timers

    def change_program(self, old: Program, now: float) -> None:
        before, after = ({each.event: each for each in p.periodics} for p in (old, self.workspace.program))
        for event in before:
            if event not in after:
                self._timers.cancel(event)
        for event, periodic in after.items():
            if event not in before:
                self._set(periodic, now + periodic.delay_s, 0)
        self._timers.sort()

    def _set(self, periodic: Periodic, due: float, fired: int) -> None:
        jitter_s = self.workspace.random.random() * periodic.jitter_s if periodic.jitter_s else 0.0
        self._timers.set(periodic.event, due + jitter_s, self._fire, (periodic, due, fired + 1))

    def _fire(self, periodic: Periodic, due: float, fired: int) -> None:
        workspace = self.workspace
        if fired != periodic.count:
            # A node that was paused does not make up for every firing that it missed.
            self._set(periodic, max(due + periodic.period_s, workspace.now - periodic.jitter_s), fired)
        workspace.events.append((periodic.event, (workspace.address, workspace.random.getrandbits(63))))

    def apply_changes(self) -> None:
        """Carry out the step's `sys::after` tuples."""
        workspace = self.workspace
        for rule, (_, key, delay_s, fact) in workspace.timer_changes:
            if delay_s is None:
                self._timers.cancel((rule.module, "after", key))
                continue
            if not SHORTEST_DELAY_S <= delay_s <= _LONGEST_DELAY_S:
                delay_s = min(max(delay_s, SHORTEST_DELAY_S), _LONGEST_DELAY_S)
            if self._timers.set((rule.module, "after", key), workspace.now + delay_s, self._deliver, (rule, fact)):
                workspace.effects.is_bare = False
        workspace.timer_changes.clear()

    def _deliver(self, rule: Rule, fact: Value) -> None:
        self.workspace.emit(rule, self.workspace.address, fact)
