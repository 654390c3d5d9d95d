"""What a client can ask of the node itself, rather than of its rules. Each answer is a list of items."""

from collections.abc import Iterable, Mapping

from elements.codec import encode
from elements.errors import Refused
from elements.shapes import Shape, show_named
from elements.values import Fact, Value, brief
from p2node._network.driver import Driver
from p2node._network.installer import Installer
from p2node._network.rulebook import Installed, Rulebook

_LONGEST_SHOWN_BYTES = 2**14


def _shown(row: Fact, shapes: Mapping[str, Shape]) -> Value:
    """Only the node knows the names of the fields. A row that it should not stop to write out goes as it is."""
    try:
        return show_named(row, shapes) if len(encode(row)) <= _LONGEST_SHOWN_BYTES else row
    except RecursionError:
        return row


class Requests:
    def __init__(self, driver: Driver, rulebook: Rulebook, installer: Installer) -> None:
        self._driver, self._rulebook, self._installer = driver, rulebook, installer

    async def answer(self, request: Fact) -> Iterable[Value]:
        """Raises Error, having changed nothing."""
        node = self._driver.node
        match request.name, request.fields:
            case "sync", ():
                return ()
            case "dump", (str(table),):
                self._rulebook.check_name(table, is_table=True)
                return node.table(table)
            case "show", (str(table),):
                self._rulebook.check_name(table, is_table=True)
                shapes = node.program.shapes
                return (_shown(Fact(table, row), shapes) for row in node.table(table))
            case "rules", ():
                return [(rule.label, rule.file, rule.line, *counts) for rule, *counts in node.counters()]
            case "install", (str(name), source, defines):
                return await self._installer.install(name, Installed.parse((source, defines)))
            case "vet", (str(name), source, defines):
                if not self._rulebook.has_database:
                    raise Refused("--all needs the database's catalog, and this node's rules do not include it")
                return await self._installer.vet(name, Installed.parse((source, defines)))
            case "uninstall", (str(name),):
                return await self._installer.uninstall(name)
            case "shared", ():
                return [name for _, files in self._driver.rows("db::toInstall") for name, _ in files]
        raise Refused(f"the request {brief(request.name)} is unknown or malformed")
