import json
import re

import pytest

from p2node._pages import replay
from tests.p2node.commands import rule_file, run
from tests.p2node.processes import eventually

TEXT = "</script><img src=x>"
SCRIPT = "10 crash n3", "20 partition n1,n2", "30 heal", f'40 send lookup(@Node, 1, Client, "{TEXT}")'
RUN = "sim", "--rules", "ring.olg", "-n", 6, "--until", 70, *(f"--at={action}" for action in SCRIPT)


def frames_of(path):
    return json.loads(re.search(r'id="recording">(.*?)</script>', path.read_text())[1])["frames"]


def test_recording_changes_nothing_and_misses_no_message(tmp_path):
    page = tmp_path / "run.html"
    output = run(*RUN, "--report", page).output
    assert output == run(*RUN).output
    frames = frames_of(page)
    assert [frame["time"] for frame in frames] == [step / 2 for step in range(141)]
    assert f" {sum(frame['messages'] for frame in frames):,} messages" in output
    assert [frame["time"] for frame in frames if [-1] in frame["changes"].values()] == [10]
    assert "<img" not in page.read_text() and not re.search(r'(src|href)="(?!data:)', page.read_text())


def test_in_a_browser_it_replays_the_run(tmp_path, browser):
    run(*RUN, "--report", tmp_path / "run.html")
    browser.open((tmp_path / "run.html").as_uri() + "#0.5")
    assert browser.texts("#now, #state") == ["0.5 s", "6 of 6 up"]
    assert browser.texts(".ring .message") and "ring::notify" in browser.texts("#relations .name")
    assert TEXT in browser.texts("#events .line")[0] and browser.texts("img") == []
    browser.click('#events [data-time="20.0"].action')
    assert browser.texts("#now, #state") == ["20 s", "5 of 6 up, in 2 groups"]
    assert browser.texts(".node.dead text") == ["n3"] and len(browser.texts(".ring .successor")) == 5
    fingers = len(browser.texts(".ring .finger"))
    browser.click(".node.live")
    assert len(browser.texts(".ring .finger")) < fingers
    browser.click("#play")
    eventually(lambda: browser.texts("#now") != ["20 s"])
    browser.click("#play")
    assert browser.fits(1200) and browser.fits(360) and browser.complaints == []


def test_a_large_run_is_cut_and_says_so(tmp_path, monkeypatch):
    for name, most in {"NODES": 8, "NODES_WITH_FINGERS": 2, "LINKS": 3, "EVENTS": 4}.items():
        monkeypatch.setattr(replay, f"MOST_{name}", most)
    page = tmp_path / "run.html"
    run("sim", "--rules", "ring.olg", "-n", 10, "--until", 5, "--watch", "bestSucc", "--report", page)
    text, frames = page.read_text(), frames_of(page)
    for note in "first 8 of 10 nodes", "first 2 of 10 nodes", "the 3 busiest links", "first 4 of":
        assert note in text
    assert text.count('<g class="node') == 8 and text.count('<tr class="line"') == 4
    assert max(len(frame["links"]) for frame in frames) == 3


@pytest.mark.parametrize("until_s", [0, 0.0001, 7.77, 1e9])
def test_any_program_and_length_can_be_replayed(tmp_path, until_s):
    page = tmp_path / "run.html"
    run("sim", rule_file(tmp_path, "b(@N) :- a(@N)."), "-n", 1, "--until", until_s, "--report", page)
    frames = frames_of(page)
    assert len(frames) <= replay.MOST_STEPS + 1 and frames[-1]["time"] == until_s


@pytest.mark.parametrize(("name", "cause"), [("no/a.html", "no folder"), (".", "is a folder"), ("a.olg", "rule file")])
def test_a_bad_file_is_refused_before_the_run(tmp_path, name, cause):
    assert cause in run("sim", "--report", tmp_path / name, status=2).output
    assert list(tmp_path.iterdir()) == []


def test_a_click_in_the_space_time_diagram_shows_why(tmp_path, browser):
    rules = """table heard(@Node, Text) key(Text).
               tell heard(@To, Text) :- say(@N, Text), for To in ["n2", "n3"].
               never both :- heard(@"n2", Text), heard(@"n3", Text)."""
    script = "1 crash n3", '2 send say("n1", "first")', "3 restart n3", f'9 send say("n1", "{TEXT}")'
    page = tmp_path / "run.html"
    run("sim", rule_file(tmp_path, rules), *(f"--at={action}" for action in script), "--report", page, status=1)
    browser.open(page.as_uri())
    assert browser.texts(".mark.fault text") == ["crash n3", "restart n3"] and len(browser.texts(".outage")) == 1
    assert len(browser.texts(".mark.receive")) == 3 and len(browser.texts(".mark.receive.aside")) == 1
    [tree] = browser.texts("#tree")
    assert tree.startswith("never both is broken") and f'say("n1", "{TEXT}")' in tree and browser.texts("img") == []
    browser.click(".mark.drop")
    assert '"n3" cannot be reached' in browser.texts("#tree")[0] and 'say("n1", "first")' in browser.texts("#tree")[0]
    assert browser.fits(1200) and browser.fits(360) and browser.complaints == []
