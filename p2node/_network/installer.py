"""Changes the rules of a running node: at a client's request, or to follow the catalog."""

from collections.abc import Collection, Mapping

import trio

from dbops.model.catalog import read_catalog
from elements.codec import decode
from elements.errors import Error, Refused
from elements.program import Program
from elements.values import brief
from p2node._network import descriptors, log
from p2node._network.driver import Driver
from p2node._network.rulebook import Installed, Rulebook
from p2node._network.ticks import tick

_RETRY_S = 2.0


class Installer:
    """Each method returns the warnings that are new, or raises Error having changed nothing."""

    def __init__(self, driver: Driver, rulebook: Rulebook) -> None:
        self._driver, self._rulebook = driver, rulebook
        self._changing, self._following = trio.Lock(), trio.Lock()
        self._followed: dict[str, tuple[bytes, str | None]] = {}  # From the catalog, with why it is not running.

    async def vet(self, name: str, addition: Installed) -> list[str]:
        return self._new_warnings(await self._compile({**self._rulebook.installed, name: addition}, self._sql_tables()))

    async def install(self, name: str, addition: Installed, *, is_vetted: bool = False) -> list[str]:
        """A file from the catalog is vetted already. A SQL table that was made since must not stop it."""
        async with self._changing:
            sql_tables = () if is_vetted else self._sql_tables()
            warnings = await self._change({**self._rulebook.installed, name: addition}, sql_tables)
        log.say(f"installed {brief(name)}")
        return warnings

    async def uninstall(self, name: str) -> list[str]:
        async with self._changing:
            installed = dict(self._rulebook.installed)
            if not installed.pop(name, None):
                others = f"; installed are: {', '.join(installed)}" if installed else ""
                raise Refused(f"nothing is installed under the name {brief(name)}{others}")
            warnings = await self._change(installed, ())
        log.say(f"uninstalled {brief(name)}")
        return warnings

    async def follow_catalog(self) -> None:
        while True:
            await self.catch_up()
            await tick(2)

    async def catch_up(self) -> None:
        """Run the catalog's files, in place of those that it had before. One that fails is only reported."""
        async with self._following:
            for _, files in self._driver.rows("db::toInstall"):  # Read under the lock, or older ones could win.
                await self._follow(dict(files))

    async def _follow(self, wanted: Mapping[str, bytes]) -> None:
        followed = self._followed
        if wanted == {name: packed for name, (packed, _) in followed.items()}:
            return
        for name in [name for name in reversed(followed) if name not in wanted]:
            del followed[name]
            if name in self._rulebook.installed:
                await self._try(name, None)
        for name, packed in wanted.items():
            if followed.get(name) != (packed, None):  # An earlier failure may have been for lack of another file.
                followed[name] = packed, await self._try(name, packed)
        outcomes = tuple([(name, *outcome) for name, outcome in followed.items()])
        self._driver.tell("db::driverNotes", "p2_installed", outcomes)

    async def _try(self, name: str, packed: bytes | None) -> str | None:
        while True:
            try:
                addition = Installed.parse(decode(packed)) if packed else None
                await (self.install(name, addition, is_vetted=True) if addition else self.uninstall(name))
                return None
            except Error as error:
                log.say(f"cannot {'install' if packed else 'uninstall'} {brief(name)} as the catalog says: {error}")
                if not descriptors.is_shortage(error.__cause__):
                    return str(error)
            await trio.sleep(_RETRY_S)

    def _sql_tables(self) -> set[str]:
        """Without the names that the running rules use already, so that those can be compiled again."""
        schemas = [read_catalog(catalog).schema for *_, catalog in self._driver.rows("db::catalog")]
        names = {table.name.lower() for schema in schemas for table in schema.declared}
        names |= {view.name.lower() for schema in schemas for view in schema.views}
        running = [name for name in self._rulebook.program.relations if not name.startswith(("db::", "ring::"))]
        return names - {name.rpartition("::")[2].lower() for name in running}

    async def _compile(self, installed: Mapping[str, Installed], sql_tables: Collection[str]) -> Program:
        try:
            return await trio.to_thread.run_sync(self._rulebook.compile, installed, sql_tables, abandon_on_cancel=True)
        except Error:
            raise
        except Exception as error:  # A fault of the compiler is no reason to stop the rules that are running.
            raise Refused(f"the compiler failed: {type(error).__name__}: {error}") from error

    async def _change(self, installed: Mapping[str, Installed], sql_tables: Collection[str]) -> list[str]:
        rulebook, driver, program = self._rulebook, self._driver, await self._compile(installed, sql_tables)
        try:
            driver.step(driver.node.load, program)
        finally:
            driver.flush()
        warnings = self._new_warnings(program)
        rulebook.program, rulebook.installed = program, dict(installed)
        return warnings

    def _new_warnings(self, program: Program) -> list[str]:
        known = _warnings(self._rulebook.program)
        return [warning for warning in _warnings(program) if warning not in known]


def _warnings(program: Program) -> list[str]:
    advice = "is not checked on a running node. Give its file to p2node sim or p2node explore."
    properties = program.properties.checks if program.properties else ()
    return [*program.warnings, *(f"warning: {each.kind} {each.name} {advice}" for each in properties)]
