"""The module that Django loads for an ENGINE."""

import re
import sqlite3
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import apsw
from django.core.exceptions import ImproperlyConfigured
from django.db.backends.base.client import BaseDatabaseClient
from django.db.backends.sqlite3 import base, features, operations, schema
from django.db.backends.utils import debug_transaction
from django.utils.asyncio import async_unsafe

import p2node
from p2node._addresses import DEFAULT_HOST, DEFAULT_PORT, join_address
from p2node._client.options import CHOICES
from p2node._client.parameters import Parameters, plain_set
from p2node._client.sockets import addresses_in
from p2node._local_cluster import P2NODE
from p2node._rebuilds import grants_for_copy, placement_for_copy
from p2node.django.creation import PLUGIN, TEST_NODES, DatabaseCreation

_OPTIONS = "nodes", "tls", "timeout", *CHOICES, "init_command", "transaction_mode"
_DJANGOS_COPY = "new__"


def connection_arguments(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `p2node.connect`."""
    options = dict(settings["OPTIONS"])
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise ImproperlyConfigured(f"p2node.django has no option {unknown[0]!r}; its OPTIONS are {', '.join(_OPTIONS)}")
    for name in "init_command", "transaction_mode":  # Every mode of BEGIN means the same.
        options.pop(name, None)
    host, port, others = settings["HOST"], settings["PORT"], options.pop("nodes", [])
    if TEST_NODES in settings:
        return {**options, "address": [settings[TEST_NODES][settings["NAME"]]], "tls": None}
    if sys.argv[1:2] == ["test"]:
        raise ImproperlyConfigured(
            "a test run may not use the live database: "
            "derive the test from django.test.TestCase, and name this alias in its `databases`"
        )
    first = [join_address(host or DEFAULT_HOST, port or DEFAULT_PORT)] if host or port else []
    return {**options, "address": addresses_in([*first, *addresses_in(others)] or None)}


class Cursor(p2node.Cursor):
    """Takes Django's `%s` and `%(name)s`."""

    _convert = base.SQLiteCursorWrapper.convert_query

    def execute(self, sql: str, parameters: Parameters | None = None) -> Self:
        with _naming_the_plugin():
            if parameters is None:
                return super().execute(sql)
            return super().execute(self._convert(sql, param_names=_names_in(parameters)), parameters)

    def executemany(self, sql: str, parameter_sets: Iterable[Parameters]) -> Self:
        sets = list(parameter_sets)
        with _naming_the_plugin():
            return super().executemany(self._convert(sql, param_names=_names_in(sets[0]) if sets else None), sets)


def _names_in(parameters: Parameters) -> list[str] | None:
    return list(parameters) if isinstance(parameters, Mapping) else None


@contextmanager
def _naming_the_plugin() -> Iterator[None]:
    try:
        yield
    except p2node.DatabaseError as error:
        if missing := re.search(r"no such function: (\w+)", str(error)):
            from p2node.django.functions import NAMES

            if missing[1].lower() in NAMES:
                error.args = (f"{error}. It is one of Django's: start every node with --plugin {PLUGIN}",)
        raise


class DatabaseFeatures(features.DatabaseFeatures):
    # The parent asks this process's `sqlite3`, or the live database.
    can_alter_table_drop_column = can_return_columns_from_insert = supports_json_field = True
    max_query_params = 999  # As in Django 5.2.
    test_db_allows_multiple_connections = True


class DatabaseOperations(operations.DatabaseOperations):
    def _quote_params_for_last_executed_query(self, params: Sequence[Any]) -> tuple[str, ...]:
        """The parent asks the database, which costs a round trip, and after a Conflict hides that error by another."""
        with self.connection.wrap_database_errors:
            return tuple(map(apsw.format_sql_value, plain_set("", params)))


class DatabaseSchemaEditor(schema.DatabaseSchemaEditor):
    def table_sql(self, model: Any) -> tuple[str, list[Any]]:
        sql, params = super().table_sql(model)
        if (name := model._meta.db_table).startswith(_DJANGOS_COPY):
            with self.connection.wrap_database_errors:
                placement = placement_for_copy(self.connection.connection, name.removeprefix(_DJANGOS_COPY))
            sql += placement.replace("%", "%%") if params else placement
        return sql, params

    def create_model(self, model: Any) -> None:
        super().create_model(model)
        if (name := model._meta.db_table).startswith(_DJANGOS_COPY):
            with self.connection.wrap_database_errors:
                grants = grants_for_copy(self.connection.connection, name.removeprefix(_DJANGOS_COPY), name)
            for grant in grants:
                self.execute(grant, None)


class DatabaseClient(BaseDatabaseClient):
    executable_name = "p2node"

    @classmethod
    def settings_to_cmd_args_env(cls, settings: Mapping[str, Any], parameters: Sequence[str]) -> tuple[list[str], None]:
        arguments = connection_arguments(settings)
        arguments["node"] = arguments.pop("address")[0]
        return [*P2NODE, "sql", *(f"--{name}={value}" for name, value in arguments.items() if value), *parameters], None


class DatabaseWrapper(base.DatabaseWrapper):
    """Its `vendor` stays "sqlite", by which expressions and other packages choose their SQL."""

    display_name = "p2node"
    Database = p2node
    client_class, creation_class = DatabaseClient, DatabaseCreation
    features_class, ops_class = DatabaseFeatures, DatabaseOperations
    SchemaEditorClass = DatabaseSchemaEditor

    def get_connection_params(self) -> dict[str, Any]:
        return connection_arguments(self.settings_dict)

    @async_unsafe
    def get_new_connection(self, conn_params: dict[str, Any]) -> p2node.Connection:
        db = p2node.connect(**conn_params, detect_types=sqlite3.PARSE_DECLTYPES | sqlite3.PARSE_COLNAMES)
        db.executescript(self.settings_dict["OPTIONS"].get("init_command", ""))
        return db

    def create_cursor(self, name: str | None = None) -> Cursor:
        return Cursor(self.connection)

    def is_usable(self) -> bool:
        """One that has lost its node finds another by itself."""
        return not self.connection._is_closed

    def is_in_memory_db(self) -> bool:
        return False

    def _start_transaction_under_autocommit(self) -> None:
        """After a Conflict, the rest of an `atomic` block must fail too, and not commit statement by statement."""
        with debug_transaction(self, "BEGIN"), self.wrap_database_errors:
            self.connection.begin()
