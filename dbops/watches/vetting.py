"""Whether a client may watch a query."""

from collections.abc import Iterator

from dbops.model.catalog import read_catalog
from dbops.model.clients import name_in
from dbops.model.errors import SqlError
from dbops.planner.preparing import permit_of
from elements.registry import element
from elements.runtime.stages import Context
from elements.values import Fact, Row


@element
def VetWatch(context: Context, event: Fact) -> Iterator[Row]:
    """vet(@N, Client, Id, Via, Text, Catalog) -> endWatch(@N, Client, Id, Via, Error, Message), if it may not."""
    node, client, watch_id, via, text, catalog = event.fields
    try:
        permit = permit_of(name_in(client) or "", read_catalog(catalog).schema, context.shared)
        statement = permit.analyse(text)
        if statement.reads_schema or statement.reads_pragma:  # It would read the whole schema, not the client's part.
            raise SqlError(f"permission denied: {permit.client} may not watch the schema")
    except SqlError as error:
        yield node, client, watch_id, via, error.kind, str(error)
