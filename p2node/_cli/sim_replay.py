"""`sim --replay`: a saved run stands in for the options that shape a run."""

import os
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource
from msgspec.structs import asdict

from elements.errors import Error
from overlog import Source, bundle
from p2node._cli.sim_run import NarratedSimulation
from p2node._exploring.deviating import DeviatingSimulation
from p2node._exploring.saved import SavedRun, Setup, read_run
from p2node._exploring.trial import missed_deviations
from p2node._programs import BUNDLED_FOLDERS
from p2node._terminal import printable

_FIXED = "nodes", "seed", "script", "latency", "bandwidth", "loss"


class ReplayedSimulation(DeviatingSimulation, NarratedSimulation):
    def tell_of_passing(self) -> None:
        missed = missed_deviations(self._schedule, self.applied)
        click.echo(f"The saved failure did not recur{f', but {missed}' if missed else ''}.", err=True)


def is_given(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE


def rule_files(options: dict[str, Any]) -> tuple[str, ...]:
    """A FILE takes the place of the default rules."""
    return (*(options["rules"] if is_given("rules") or not options["files"] else ()), *options["files"])


def _texts(source: Source) -> list[str]:
    return [text for _, text in source.includes]


def _tell_of_changes(setup: Setup) -> None:
    for source in setup.rules:
        path = Path(setup.folder, source.name)
        try:
            is_changed = os.path.isfile(path) and _texts(bundle(path, BUNDLED_FOLDERS)) != _texts(source)
        except Error:
            is_changed = True
        if is_changed:
            advice = f"This replays the rules as they were; to try the new ones, add --rules {source.name}"
            click.echo(printable(f"warning: {source.name} has changed since the run was saved. {advice}"), err=True)


def _restored(saved: SavedRun, options: dict[str, Any]) -> dict[str, Any]:
    """Rules, defines and the end may be given anew, to try a fix."""
    if not (setup := saved.setup):
        raise Error("that run is of a scenario in Python: repeat it with p2node.explore(scenario, replay=FILE)")
    for option in click.get_current_context().command.params:
        if option.name in _FIXED and is_given(option.name):
            raise click.UsageError(f"the saved run fixes {option.opts[-1]}, so leave that out")
    if setup.plugins and not options["plugins"]:  # A file from somebody else must not choose code to run.
        raise Error(f"the saved run needs {' '.join(f'--plugin {name}' for name in setup.plugins)}")
    restored = {name: value for name, value in asdict(setup).items() if name in options and not is_given(name)}
    if is_given("rules") or options["files"]:
        restored["rules"] = rule_files(options)
    else:
        _tell_of_changes(setup)
    return restored | {"schedule": saved.schedule, "seed": saved.schedule.seed, "plugins": options["plugins"]}


def replayable(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --replay, and passes the command a `schedule`, and its FILEs among its `rules`."""

    @wraps(command)
    def run(saved: str | None, **options: Any) -> None:
        if saved is None:
            options |= {"rules": rule_files(options), "schedule": None}
        else:
            options |= _restored(read_run(saved), options)
        del options["files"]
        command(**options)

    return click.option("--replay", "saved", metavar="FILE", help="Repeat a run that explore saved.")(run)
