from contextlib import closing
from pathlib import Path

import click

from elements.errors import Error
from p2node._backup.contents import BackupError
from p2node._backup.new_file import new_file
from p2node._backup.snapshot import back_up
from p2node._cli.copying import load_any, note, progress_display
from p2node._cli.options import client_options, plugin_option
from p2node._cli.signals import interrupt_once
from p2node._client.permission import require_admin
from p2node._client.sockets import connect
from p2node._terminal import counted, printable

_PATH = click.Path(path_type=Path, readable=False)


@click.command()
@click.argument("file", type=_PATH)
@click.argument("folders", metavar="[DIR]...", type=_PATH, nargs=-1)
@click.option("--replace", is_flag=True, help="Replace FILE if it exists, once the new one is whole.")
@click.option("--allow-missing", is_flag=True, help="Go on without the LOCAL rows of members that do not answer.")
@click.option("--from-data", is_flag=True, help="Ask no node: salvage what the data directories DIR... hold.")
@plugin_option
@client_options
def backup(
    file: Path,
    folders: tuple[Path, ...],
    replace: bool,
    allow_missing: bool,
    from_data: bool,
    plugins: tuple[str, ...],
    node: str,
    timeout_s: float,
    tls: str | None,
) -> None:
    """Copy the database, as of one instant and while writes go on, to a FILE that plain SQLite opens.

    The file appears whole or not at all. With --from-data it is made from the directories of stopped nodes, for a
    cluster that has lost its majority, and the command lists the rows that are missing or may be stale.
    """
    if from_data != bool(folders):
        raise click.UsageError("write backup FILE, or backup FILE --from-data DIR...")
    if any(file.resolve().parent == folder.resolve() for folder in folders):
        raise click.UsageError("put FILE outside the data directories")
    load_any(plugins)
    interrupt_once()
    try:
        with new_file(file, may_replace=replace) as partial, progress_display() as progress:
            if from_data:
                from p2node._backup.salvage import salvage  # It needs the compiler, which is slow to import.

                written = salvage(folders, partial, progress)
            else:
                with closing(connect(node, timeout_s, autocommit=True, tls=tls)) as db:
                    require_admin(db, "a backup")
                    written = back_up(db, partial, allow_missing, note, progress)
    except (Error, KeyboardInterrupt) as error:
        raise BackupError(f"{str(error) or 'interrupted'}\nno backup was written") from None
    for each in written.notes:
        note(each)
    for gap in written.gaps:
        click.echo(printable(f"warning: {gap}"), err=True)
    size = f"{counted(written.counts.total(), 'row')} of {counted(len(written.tables), 'table')}"
    gaps = f", with {counted(len(written.gaps), 'warning')}" if written.gaps else ""
    click.echo(printable(f"backed up {size} to {file}{gaps}"))
