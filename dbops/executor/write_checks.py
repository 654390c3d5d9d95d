"""CheckWrite: a participant's last look at a write, under its locks. What passes cannot fail when it is applied."""

from collections.abc import Iterator

from dbops.executor.executions import Executions
from dbops.executor.updates import Update
from dbops.model.catalog import Group
from dbops.model.packing import unpack
from dbops.storage import changes
from dbops.storage.usage import Usage
from dbops.txn.requests import (
    HeldChanges,
    KeyedUpdate,
    NewSpan,
    Replacements,
    RowImages,
    WithCommand,
    Write,
    read_write,
)
from elements.registry import element
from elements.runtime.stages import Context
from elements.values import Fact, Row


@element
def CheckWrite(context: Context, event: Fact) -> Iterator[Row]:
    """checkWrite(@N, G, Txn, Write, Tag) -> writeChecked(@N, G, Txn, Changes, Tag), with null if it collides."""
    node, group, txn, fact, tag = event.fields
    context.shared(Usage)[group].writes.add(1, context.now)
    write = read_write(fact)
    data = _to_log(context, group, txn, write)
    beside = write.span if isinstance(write, NewSpan) else write.command if isinstance(write, WithCommand) else None
    yield node, group, txn, data and (data, beside), tag


def _to_log(context: Context, group: Group, txn: Row, write: Write | None) -> bytes | None:
    match write:
        case RowImages(data, guesses):
            return None if guesses and changes.any_present(context.read(), group, guesses) else data
        case Replacements(data):
            return changes.with_old_rows(context.read(), group, data)
        case NewSpan(data):
            return data
        case WithCommand(inner):
            return _to_log(context, group, txn, read_write(inner)) if inner else changes.pack_changes([])
        case KeyedUpdate(packed):
            return _to_log(context, group, txn, Update(*unpack(packed)).at_once(context, group))
        case HeldChanges(execution):
            held = context.shared(Executions).get((*txn, execution))
            return _to_log(context, group, txn, held.changes.get(group) if held else None)
    return None
