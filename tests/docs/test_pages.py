"""Runs the examples of README.md, examples/README.md and docs/*.md.

Each page gets an empty folder, with a copy of examples/ in it, and its fenced blocks take effect in order.

    ```ANY file=NAME    is written to that file; with `append`, added to its end
    ```prolog           is compiled (the whole file, if it has one), after loading `plugin=FILE` if given
    ```python           is executed unless it is a file; a page's blocks share their variables
    ```pycon            is the same, as a doctest
    ```console          has each `$ command` run by bash
    anything else       such as sh or text, is left alone, and so is a block marked `skip`

A block marked `npm` needs packages from npm. It takes effect only if $DOCS_NODE_MODULES has them, as in `make suites`.

In a console block, the lines after a command are its output, stdout and stderr together. `...` matches any text
within a line, and alone on a line any number of lines. Runs of blanks count as one. A command that shows no output may
print anything. It must exit with 0, unless the block is marked `fails`. In a block marked `retry`, a command is
repeated until its output matches, for state that takes a moment to spread. A command goes on after a final backslash.
The random part of a client's address matches any other.

A node or `p2node cluster`, with or without a final `&`, keeps running until the page ends or `$ kill %N` stops the
Nth of them. The page goes on once it has said `ready` and its shown lines have appeared among its output.
The ports from 127.0.0.1:10000 to :10015, also as defaults, stand for free ones. In Python, spell out the address.

Links to pages, to their headings and to files must lead somewhere.
"""

import doctest
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, chdir, suppress
from pathlib import Path
from unittest.mock import patch

import pytest

from elements import functions, registry
from elements.state.sql_functions import SQL_FUNCTIONS
from overlog import Source
from p2node._programs import compile_rules, load_plugins

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)(.*)\n((?:.*\n)*?)```$", re.MULTILINE)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
SERVER = re.compile(r"p2node(?: cluster\b|(?=$| &| -(?!h|-help)))")
FIRST_PORT, PORTS, WAIT_S = 10000, 16, 60


def free_ports():
    """The first of a run of them, below those that the system hands out."""
    while True:
        first = random.SystemRandom().randrange(12000, 30000, PORTS)
        with suppress(OSError), ExitStack() as sockets:
            for port in range(first, first + PORTS):
                sockets.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first


def moved(text, old, new):
    def move(match):
        return f"{match[1]}{int(match[2]) - old + new}" if 0 <= int(match[2]) - old < PORTS else match[0]

    return re.sub(r'(127\.0\.0\.1:|"PORT": )(\d+)', move, text)


def matches(shown, output):
    def lines(text):
        text = re.sub(r"(?<=\d)/[0-9a-f]{16}\b", "/client", text)
        return [" ".join(line.split()) for line in text.strip().splitlines()]

    parts = [
        r"(?:.*\n)*?" if line == "..." else ".*".join(map(re.escape, line.split("..."))) + "\n" for line in lines(shown)
    ]
    return not parts or bool(re.fullmatch("".join(parts), "".join(line + "\n" for line in lines(output))))


def await_output(attempt, *, retry=True):
    deadline = time.monotonic() + (WAIT_S if retry else 0)
    while problem := attempt():
        assert time.monotonic() < deadline, problem
        time.sleep(0.1)


class Reader(ExitStack):
    """Follows a page, as a reader would."""

    def __init__(self):
        super().__init__()
        self.port, self.servers, self.variables = free_ports(), [], {"__name__": "page"}
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        self.environment = os.environ | {"PATH": path, "P2NODE": f"127.0.0.1:{self.port}"}

    def follow(self, language, marks, text):
        text = moved(text, FIRST_PORT, self.port)
        if name := marks.get("file"):
            with open(name, "a" if "append" in marks else "w") as file:
                file.write(text)
        if language == "prolog" and "fails" not in marks:
            load_plugins([marks["plugin"]] if "plugin" in marks else [])
            compile_rules([name or Source("block.olg", text)])
        elif language == "python" and not name:
            exec(text, self.variables)
        elif language == "pycon":
            test = doctest.DocTestParser().get_doctest(text, self.variables, "block", None, 0)
            runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
            assert not runner.run(test, clear_globs=False).failed
            self.variables = test.globs
        elif language == "console":
            for command, shown in COMMAND.findall(text):
                self.type(command, shown, marks)

    def type(self, command, shown, marks):
        if job := re.match(r"kill((?: %\d+)+)", command):
            for number in job[1].replace("%", "").split():
                self.stop(self.servers[int(number) - 1])
        elif SERVER.match(command) and "fails" not in marks:
            self.serve(command, shown)
        else:
            await_output(lambda: self.attempt(command, shown, "fails" in marks), retry="retry" in marks)

    def start(self, command, output):
        if (server := SERVER.match(command)) and not re.search("--listen|--port", command):
            option = f"--port {self.port}" if "cluster" in server[0] else f"--listen 127.0.0.1:{self.port}"
            command = f"{server[0]} {option}{command[server.end() :]}"
        process = subprocess.Popen(
            ["bash", "-c", command.replace(f"--port {FIRST_PORT}", f"--port {self.port}")],
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self.callback(self.stop, process)
        return process

    def attempt(self, command, shown, fails):
        process = self.start(command, subprocess.PIPE)
        output = process.communicate(timeout=2 * WAIT_S)[0]
        if bool(process.returncode) == fails and "Traceback" not in output and matches(shown, output):
            return None
        return f"$ {command}\n{output}(status {process.returncode}), but the page shows:\n{shown}"

    def serve(self, command, shown):
        log = Path(f".server{len(self.servers) + 1}.log")
        with log.open("w") as file:
            self.servers.append(self.start(re.sub(r"\s*&?\s*(\s#.*)?$", "", command), file))

        def attempt():
            output = log.read_text()
            assert self.servers[-1].poll() is None, f"$ {command}\n{output}"
            wanted = ["ready ...", *shown.splitlines()]
            return None if all(matches(f"...\n{line}\n...", output) for line in wanted) else f"$ {command}\n{output}"

        await_output(attempt)

    @staticmethod
    def stop(process):
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(WAIT_S)


def page_name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_the_examples_do_what_the_page_says(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    if packages := os.environ.get("DOCS_NODE_MODULES"):
        (tmp_path / "node_modules").symlink_to(packages)
    text = page.read_text()
    compile_rules([])  # The bundled functions register now, so that only the page's own are forgotten afterwards.
    with chdir(tmp_path), Reader() as reader:
        for registered in registry.FUNCTIONS, registry.ELEMENTS, SQL_FUNCTIONS:
            reader.enter_context(patch.dict(registered))
        for block in BLOCK.finditer(text):
            marks = dict(word.partition("=")[::2] for word in block[2].split())
            assert marks.keys() <= {"file", "append", "plugin", "fails", "retry", "skip", "npm"}, block[0]
            if "skip" not in marks and (packages or "npm" not in marks):
                print(f"{page_name(page)}:{text.count(chr(10), 0, block.start()) + 1}")  # Shown on failure.
                reader.follow(block[1], marks, block[3])


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_lead_somewhere(page):
    def leads_somewhere(link):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        return target.exists() and (not anchor or anchor in anchors_of(target))

    links = re.findall(r"\]\(([^):\s]+)\)", re.sub(r"`[^`\n]*`", "", BLOCK.sub("", page.read_text())))
    assert [link for link in links if not leads_somewhere(link)] == []


def test_the_reference_lists_every_built_in_function():
    reference = (ROOT / "docs/language.md").read_text()
    assert [name for name in vars(functions) if name.startswith("f_") and f"`{name}(" not in reference] == []


@pytest.mark.parametrize(
    ("shown", "expected"),
    [("a  1\nb 2", True), ("a ...\n...", True), ("...\nb 2\n...", True), ("a 1", False), ("a...2", False)],
)
def test_wildcards(shown, expected):
    assert matches(shown, "a 1\nb   2\n") == expected
