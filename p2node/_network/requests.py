"""What a client can ask of the node itself, rather than of its rules. Each answer is a list of items."""

from collections.abc import Mapping, Sequence

import trio

from elements.errors import Error, Refused
from elements.values import Fact, Value, brief
from overlog import Source
from p2node._network import log
from p2node._network.driver import Driver
from p2node._network.rulebook import Installed, Rulebook
from p2node._wire import has_types


def _are_text_pairs(pairs: Value) -> bool:
    return all(has_types(pair, str, str) for pair in pairs)


class Requests:
    def __init__(self, driver: Driver, rulebook: Rulebook) -> None:
        self._driver, self._rulebook = driver, rulebook
        self._changing = trio.Lock()

    async def answer(self, request: Fact) -> Sequence[Value]:
        """Raises Error, having changed nothing."""
        node = self._driver.node
        match request.name, request.fields:
            case "sync", ():
                return ()
            case "dump", (str(table),):
                self._rulebook.check_name(table, is_table=True)
                return node.table(table)
            case "rules", ():
                return [(rule.label, rule.file, rule.line, *counts) for rule, *counts in node.counters()]
            case "install", (str(name), (str(file), str(text), tuple(includes)), tuple(defines)) if _are_text_pairs(
                includes + defines
            ):
                return await self._install(name, Installed(Source(file, text, includes), dict(defines)))
            case "uninstall", (str(name),):
                return await self._uninstall(name)
        raise Refused(f"the request {brief(request.name)} is unknown or malformed")

    async def _install(self, name: str, addition: Installed) -> list[str]:
        async with self._changing:
            warnings = await self._change({**self._rulebook.installed, name: addition})
        log.say(f"installed {brief(name)}")
        return warnings

    async def _uninstall(self, name: str) -> list[str]:
        async with self._changing:
            installed = dict(self._rulebook.installed)
            if not installed.pop(name, None):
                others = f"; installed are: {', '.join(installed)}" if installed else ""
                raise Refused(f"nothing is installed under the name {brief(name)}{others}")
            warnings = await self._change(installed)
        log.say(f"uninstalled {brief(name)}")
        return warnings

    async def _change(self, installed: Mapping[str, Installed]) -> list[str]:
        """Return the warnings that are new."""
        rulebook, driver = self._rulebook, self._driver
        try:
            program = await trio.to_thread.run_sync(rulebook.compile, installed)
        except Error:
            raise
        except Exception as error:  # A fault of the compiler is no reason to stop the rules that are running.
            raise Refused(f"the compiler failed: {type(error).__name__}: {error}") from error
        try:
            driver.step(driver.node.load, program)
        finally:
            driver.flush()
        known, rulebook.program, rulebook.installed = rulebook.program.warnings, program, dict(installed)
        return [warning for warning in program.warnings if warning not in known]
