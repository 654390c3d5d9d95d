"""`make suites`: SQLAlchemy's and Django's own tests, and programs for libSQL's clients, on p2node and on SQLite.

A test that passes on SQLite must pass on p2node, where a skip is no pass, or else be listed in docs/suites.md.
"""

import json
import os
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from p2node._local_cluster import LocalCluster
from tests.suites import libsql
from tests.suites.comparison import PASSED, compare, exceptions_in, judge_results

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
DJANGO_APPS = (
    *("basic", "lookup", "queries", "aggregation", "expressions", "db_functions", "delete", "many_to_many"),
    *("bulk_create", "get_or_create", "transactions", "constraints", "introspection", "schema", "migrations"),
)
PARTS = "sqlalchemy", *DJANGO_APPS, *libsql.PROGRAMS
LONGEST_PART_S = 3600


def source_of(package, folder):
    """The source distribution of the installed version, unpacked."""
    source = folder / f"{package}-{version(package)}"
    if not source.exists():
        download = "download", "-q", "--no-deps", "--no-binary", package, "-d", folder, f"{package}=={version(package)}"
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        with tarfile.open(f"{source}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
    return source


def run(part, database, folder):
    """The outcome of each test, by name."""
    outcomes = folder / f"{part}.{database}.json"
    outcomes.unlink(missing_ok=True)
    paths = [ROOT]
    with ExitStack() as stack:
        told = {"SUITE_DATABASE": database, "SUITE_OUTCOMES": outcomes}
        if part in libsql.PROGRAMS:
            command = libsql.command(part, folder)
            told["SUITE_TARGET"] = json.dumps(stack.enter_context(libsql.target(database)))
        elif part == "sqlalchemy":
            url = "sqlite:///suite.db"
            if database == "p2node":
                url = f"p2node://{stack.enter_context(LocalCluster(['--temporary'])).start(1)[0].address}"
            paths.append(source_of("sqlalchemy", folder))  # It says what SQLite can do, in test/requirements.py.
            command = [sys.executable, "-m", "pytest", "-q", "-c", os.devnull, "-p", "no:cacheprovider", "--dburi", url]
            command += ["-p", "tests.suites.sqlalchemy_plugin", "--pyargs", "sqlalchemy.testing.suite"]
            command += ["--tb=line", "--rootdir", HERE]  # The root is for setup.cfg.
        else:
            command = [sys.executable, source_of("django", folder) / "tests/runtests.py", part, "--parallel=1"]
            command += ["--noinput", "--settings=tests.suites.django_settings"]
        told["PYTHONPATH"] = os.pathsep.join(map(str, paths))
        log = stack.enter_context(outcomes.with_suffix(".log").open("w"))
        own = stack.enter_context(TemporaryDirectory(dir=folder))  # Django would take Drizzle's migrations/ for an app.
        options = {"stdout": log, "stderr": log, "cwd": own, "env": os.environ | told, "timeout": LONGEST_PART_S}
        subprocess.run(command, **options)
    if not outcomes.exists():
        raise click.ClickException(f"{part} did not finish on {database}; see {log.name}")
    return json.loads(outcomes.read_text())


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--folder", type=Path, default=ROOT / "build/suites", help="For the sources, logs and outcomes.")
@click.option("--reuse", type=click.Choice(["sqlite", "p2node"]), multiple=True, help="Keep its recorded outcomes.")
@click.option("--jobs", type=click.IntRange(1), default=2, help="How many parts run at once.")
def main(parts, folder, reuse, jobs):
    parts, folder = list(dict.fromkeys(parts or PARTS)), folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    for package in {
        "sqlalchemy" if part == "sqlalchemy" else "django" for part in parts if part not in libsql.PROGRAMS
    }:
        source_of(package, folder)  # Before two parts want it at once.
    if needs_npm := not libsql.JAVASCRIPT.keys().isdisjoint(parts):
        libsql.install_packages(folder)

    def outcomes(part, database):
        recorded = folder / f"{part}.{database}.json"
        is_kept = database in reuse and recorded.exists()
        return json.loads(recorded.read_text()) if is_kept else run(part, database, folder)

    exceptions, problems = exceptions_in((ROOT / "docs/suites.md").read_text()), []
    with ThreadPoolExecutor(jobs) as pool:
        results = pool.map(lambda part: (outcomes(part, "sqlite"), outcomes(part, "p2node")), parts)
        for part, pair in zip(parts, results, strict=True):
            expected, found = judge_results(*pair) if part in libsql.PROGRAMS else pair
            wanted = [name for name, outcome in expected.items() if outcome == PASSED]
            passed = sum(found.get(name) == PASSED for name in wanted)
            click.echo(f"{part:14} {passed:5} of the {len(wanted):5} that pass on SQLite")
            problems += compare(expected, found, [each for each in exceptions if each.part == part])
    if needs_npm and not libsql.is_page_right(folder):
        problems.append("an example of docs/libsql.md failed")
    if problems:
        raise click.ClickException("\n".join([f"docs/suites.md does not say this (logs are in {folder}):", *problems]))


if __name__ == "__main__":
    main()
