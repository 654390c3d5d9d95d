"""The cache of compiled programs."""

import pytest

from elements import registry
from overlog import Source
from p2node import _program_cache
from p2node._programs import compile_rules, shared_program

SOURCES = [Source("mine.olg", '#include "ring.olg"')]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(_program_cache, "is_bundled", lambda _: True)  # Other tests leave their plugins registered.
    _program_cache.save(SOURCES, {}, compile_rules(SOURCES))
    return tmp_path / "p2node"


def test_only_the_same_text_and_macros_find_a_program(folder):
    assert _program_cache.load(SOURCES, {}).relations == compile_rules(SOURCES).relations
    assert _program_cache.load(SOURCES, {"SUCCESSORS": "3"}) is None
    assert _program_cache.load([Source("mine.olg", SOURCES[0].text + " ")], {}) is None


def test_a_damaged_file_or_a_shared_folder_is_not_used(folder):
    folder.chmod(0o777)
    assert _program_cache.load(SOURCES, {}) is None
    folder.chmod(0o700)
    next(folder.iterdir()).write_bytes(b"junk")
    assert _program_cache.load(SOURCES, {}) is None


def test_a_plugin_turns_it_off(folder, monkeypatch):
    monkeypatch.setattr(_program_cache, "is_bundled", registry.is_bundled)
    monkeypatch.setitem(registry.ELEMENTS, "Mine", lambda context, event: None)
    assert _program_cache.load(SOURCES, {}) is None


def test_simulations_share_a_text_until_a_plugin_changes(monkeypatch):
    program = shared_program(SOURCES)
    assert shared_program(SOURCES) is program is not shared_program(SOURCES, {"SUCCESSORS": 3})
    monkeypatch.setitem(registry.ELEMENTS, "Mine", lambda context, event: None)
    assert shared_program(SOURCES) is not program
