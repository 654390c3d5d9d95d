"""The SQLite that comes with p2node, under the names by which `sqlite3` tells frameworks what SQL they may write."""

import apsw

sqlite_version = apsw.sqlite_lib_version()
sqlite_version_info = tuple(map(int, sqlite_version.split(".")))
