from tests.p2node.commands import rule_file, run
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
