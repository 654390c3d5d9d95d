"""The tour names files and messages, and must not outlive them."""

import re
from pathlib import Path

from p2node._programs import shared_program

ROOT = Path(__file__).parents[2]
TOUR = (ROOT / "docs/architecture.md").read_text()


def test_every_file_that_it_names_exists():
    paths = re.findall(r"`(\w+/[\w/]+\.(?:py|olg))`", TOUR)
    assert paths
    assert [path for path in paths if not (ROOT / path).exists() and not (ROOT / "dbops" / path).exists()] == []


def test_every_arrow_of_its_diagrams_is_a_relation():
    relations = {name.removeprefix("db::") for name in shared_program(["chord.olg"]).relations}
    arrows = set(re.findall(r"->>\w: (\w+)", TOUR))
    assert arrows and arrows <= relations
