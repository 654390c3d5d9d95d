import subprocess
import sys

import pytest

from tests.p2node.commands import rule_file, run
from tests.p2node.processes import P2NODE
from tests.support import tables


def test_several_files_are_one_program(tmp_path):
    first = rule_file(tmp_path, tables("t 2") + "t(@Me, 1).", "first.olg")
    result = run("check", first, rule_file(tmp_path, "out(@N, X) :- go(@N), t(@N, X)."))
    assert (result.stdout, result.stderr) == ("ok: 1 rule, 1 table, 0 warnings\n", "")


def test_a_bundled_file_needs_no_path():
    assert run("check", "ring.olg").stdout.endswith(" 0 warnings\n")


def test_an_error_points_at_its_cause_and_cannot_drive_the_terminal(tmp_path):
    result = run("check", rule_file(tmp_path, '\nout(@N, Missing, "\x1b[2J") :- go(@N).'), status=1)
    assert "test.olg:2:9: error" in result.stderr and "\x1b" not in result.stderr and not result.stdout


def test_a_warning_is_no_failure(tmp_path):
    result = run("check", rule_file(tmp_path, "request(@N) :- go(@N). out(@N) :- reqest(@N)."))
    assert "warning" in result.stderr and "Did you mean request?" in result.stderr


def test_defines_and_plugins(tmp_path):
    rules = rule_file(tmp_path, "out(@N, f_only_checked(SIZE)) :- go(@N).")
    plugin = rule_file(tmp_path, "import p2node\n@p2node.function\ndef only_checked(x): return x", "checked.py")
    assert "f_only_checked" in run("check", rules, "-D", "SIZE=1", status=1).stderr
    assert "SIZE" in run("check", rules, "--plugin", plugin, status=1).stderr
    assert run("check", rules, "--plugin", plugin, "-D", "SIZE=1").stdout.startswith("ok")


def test_a_missing_file_or_a_folder(tmp_path):
    assert "no rule file" in run("check", tmp_path / "none.olg", status=1).stderr
    assert "cannot read" in run("check", tmp_path, status=1).stderr


def test_a_file_named_without_its_suffix_is_suggested(tmp_path, monkeypatch):
    rule_file(tmp_path, "", "shop.olg"), rule_file(tmp_path, "", "unsuffixed.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder])
    assert "Did you mean shop.olg?" in run("check", "shop", status=1).stderr
    assert "the file unsuffixed.py?" in run("check", "shop.olg", "--plugin", "unsuffixed", status=1).stderr


def test_a_plugin_imports_a_module_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    rule_file(tmp_path, "", "beside_the_plugin.py")
    plugin = rule_file(tmp_path, "import beside_the_plugin", "importer.py")
    assert run("check", rule_file(tmp_path, ""), "--plugin", plugin).stdout.startswith("ok")


def test_sim_takes_files_as_check_does(tmp_path):
    facts = rule_file(tmp_path, "t(@Me, 1).", "facts.olg")
    result = run("sim", rule_file(tmp_path, tables("t 2")), "--rules", facts, "-n", 2, "--dump", "t")
    assert result.stdout == 't("n1", 1)\nt("n2", 1)\n'
    assert " 0 messages" in run("sim", facts).stderr


def test_graph_shows_wildcards_as_written(tmp_path):
    rules = rule_file(tmp_path, tables("t 2") + "out(@N) :- go(@N, _, [_, L]), t(@N, _), for _ in L, _ := 1.")
    assert "_#" not in run("graph", rules).stdout


def test_send_does_not_import_the_compiler():
    script = "import sys, p2node._cli.send; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "overlog.parse" in modules and "overlog.compiler" not in modules


@pytest.mark.parametrize("arguments", [["--version"], ["check", "ring.olg"]])
def test_output_that_cannot_be_written_is_one_line(arguments):
    with open("/dev/full", "w") as full:
        result = subprocess.run([*P2NODE, *arguments], stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and "No space left" in result.stderr
