"""Runs the command line in this process, for the commands that need no node."""

from click.testing import CliRunner

from p2node._cli import main


def run(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def rule_file(folder, text, name="test.olg"):
    (folder / name).write_text(text)
    return folder / name
