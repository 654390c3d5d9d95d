"""What the backend adds to Django's own for SQLite. `make suites` tests the rest."""

import subprocess
import sys

import pytest

from p2node._local_cluster import LocalCluster
from tests.p2node.processes import Nodes, place

MANAGE = "import sys, django.core.management as m; m.execute_from_command_line(sys.argv)"
MODELS = """
from django.db import models

class Note(models.Model):
    day = models.DateField()
"""
TESTS = """
import datetime, unittest
from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from django.test import TestCase, TransactionTestCase
from app.models import Note

DAY = datetime.date(2024, 3, 9)

class Raw(TestCase):
    def test_declared_types_are_converted(self):
        Note.objects.create(day=DAY)
        with connections["default"].cursor() as cursor:
            self.assertEqual(cursor.execute("SELECT day FROM app_note WHERE id > %s", [0]).fetchall(), [(DAY,)])

class Mirrored(TransactionTestCase):
    databases, reset_sequences = {"default", "mirror"}, True

    def test_a_mirror_sees_the_test_database(self):
        Note.objects.create(day=DAY)
        self.assertEqual(Note.objects.using("mirror").get(day__month=3).pk, 1)

class Careless(unittest.TestCase):
    def test_a_database_that_no_test_names_is_out_of_reach(self):
        with self.assertRaisesRegex(ImproperlyConfigured, "live database"):
            Note.objects.using("unnamed").count()
"""
CONFLICT = """
import datetime, p2node
from django.db import OperationalError, connection, transaction
from app.models import Note

day = datetime.date(2024, 3, 9)
Note.objects.create(pk=1, day=day)
assert "VALUES (1, '2024-03-09')" in connection.queries[-1]["sql"]
try:
    with transaction.atomic():
        note = Note.objects.get()
        Note.objects.using("unnamed").update(day=day.replace(year=2025))
        try:
            with transaction.atomic():
                note.save()
        except OperationalError as error:
            assert isinstance(error.__cause__, p2node.Conflict)
        Note.objects.create(pk=2, day=day)
except transaction.TransactionManagementError:
    print(*Note.objects.values_list("pk", "day__year"))
assert connection.is_usable()
connection.connection.close()
assert not connection.is_usable()
"""
REBUILD = """
from django.db import connection, models

class Log(models.Model):
    at = models.IntegerField()
    class Meta:
        app_label = "app"

with connection.schema_editor() as editor:
    editor.create_model(Log)
    editor.execute("ALTER TABLE app_log SET (replicas = 5, ttl = 60, ttl_column = 'at')")
    editor.execute("CREATE TABLE beside (id INTEGER PRIMARY KEY) WITH (colocate = app_log)")
    editor.execute('GRANT INSERT ON app_log TO "100%s"', None)
with connection.schema_editor() as editor:
    optional = models.IntegerField(null=True)
    optional.set_attributes_from_name("at")
    editor.alter_field(Log, Log._meta.get_field("at"), optional)
Log.objects.create(at=None)
print(*connection.cursor().execute("SELECT replicas, ttl, ttl_column FROM p2_tables WHERE name = 'app_log'"))
print(*connection.cursor().execute("SELECT * FROM p2_grants"))
print(*connection.cursor().execute("SELECT DISTINCT contents FROM p2_fragments WHERE contents LIKE '%beside%'"))
with connection.schema_editor() as editor:
    editor.delete_model(Log)
    editor.execute("DROP TABLE beside")
"""


def manage(folder, address, *arguments, status=0, **settings):
    host, port = place(address)
    database = {"ENGINE": "p2node.django", "HOST": host, "PORT": port, **settings}
    databases = {"default": database, "mirror": {**database, "TEST": {"MIRROR": "default"}}}
    databases["unnamed"] = {**database, "NAME": "unnamed"}
    (folder / "app").mkdir(exist_ok=True)
    files = {"manage.py": MANAGE, "app/__init__.py": "", "app/models.py": MODELS, "app/tests.py": TESTS}
    files["settings.py"] = f"DATABASES = {databases}\nINSTALLED_APPS = ['app']\nSECRET_KEY = 'x'\nDEBUG = True"
    for name, text in files.items():
        (folder / name).write_text(text)
    command = [sys.executable, "-B", "manage.py", *arguments, "--settings=settings"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    assert result.returncode == status, result.stderr
    return result


@pytest.mark.parametrize("option", ["--keepdb", pytest.param("--parallel=2", marks=pytest.mark.soak)])
def test_tests_never_reach_the_live_database(tmp_path, option):
    with Nodes(tmp_path) as nodes:
        live, address = nodes.reserve()
        live.listen()
        assert "Ran 3 tests" in manage(tmp_path, address, "test", option).stderr
        live.setblocking(False)
        with pytest.raises(BlockingIOError):
            live.accept()


def test_nothing_of_a_block_commits_after_a_conflict(tmp_path, address):
    with Nodes(tmp_path) as nodes:
        _, dead = nodes.reserve()
        manage(tmp_path, dead, "migrate", "--run-syncdb", OPTIONS={"nodes": [address]})
    assert manage(tmp_path, address, "shell", "-v0", "-c", CONFLICT).stdout == "(1, 2025)\n"


def test_a_node_without_the_plugin_is_named_as_the_cause(tmp_path):
    query = "from django.db import connection; connection.cursor().execute('SELECT RAND()')"
    with LocalCluster(["--temporary"]) as cluster:
        result = manage(tmp_path, cluster.start(1)[0].address, "shell", "-c", query, status=1)
    assert "--plugin p2node.django.functions" in result.stderr.splitlines()[-1]


def test_an_unknown_option_is_refused(tmp_path, address):
    assert "no option 'uri'" in manage(tmp_path, address, "migrate", status=1, OPTIONS={"uri": True}).stderr


def test_a_rebuilt_table_keeps_its_options_grants_and_companions(tmp_path, address):
    shown = manage(tmp_path, address, "shell", "-v0", "-c", REBUILD).stdout.splitlines()
    assert shown == ["(5, 60, 'at')", "('app_log', '100%s', 'INSERT')", "('beside, app_log',)"]
