"""The port of --http, on real nodes."""

import json
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path

import pytest
import trio
import trio.testing

import p2node
from p2node._cli.options import port_or_address
from p2node._pages.readings import Readings
from p2node._pages.site import MAX_CONNECTIONS, Pages, serve_pages
from tests.p2node.commands import run
from tests.p2node.processes import WAIT_S, Nodes, await_log, cli, eventually, place

NAME = '<img src=x>"\\\n'
QUOTED = '"' + NAME.replace('"', '""') + '"'
WATCHED = f"SELECT count(*) AS [</td><script>alert(1)</script>] FROM {QUOTED}"


def page_of(node):
    await_log(node, "status page at")
    return re.search(r"http://(\S+)/", "\n".join(list(node.log)))[1]


def get(node, path, method="GET", **headers):
    with closing(HTTPConnection(page_of(node), timeout=WAIT_S)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        return response


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("pages")) as nodes:
        node = nodes.start("--http", 0)
        with p2node.connect(node.address, autocommit=True) as db, p2node.connect(node.address) as other:
            db.execute(f"CREATE TABLE {QUOTED} (k INTEGER PRIMARY KEY)")
            db.execute(f"INSERT INTO {QUOTED} VALUES (1), (2), (3)")
            db.execute("CREATE TABLE held (k)")
            with db.watch(WATCHED) as watch:
                watch.poll(WAIT_S)
                other.execute("INSERT INTO held SELECT 1 AS [<b>]")
                yield node


def test_the_page_keeps_names_and_statements_as_text(node):
    page = get(node, "/")
    assert "&lt;img src=x&gt;" in page.text and "<img" not in page.text and "<script>alert" not in page.text
    assert "3 rows" in page.text and "&lt;script&gt;alert(1)" in page.text and "&lt;b&gt;" in page.text
    assert "FROM p2_" not in page.text and "://" not in page.text
    assert page.headers["content-security-policy"].startswith("default-src 'none'")


def test_metrics_are_well_formed_and_documented(node):
    lines = get(node, "/metrics").text.splitlines()
    assert r'p2node_table_rows{table="<img src=x>\"\\\n"} 3' in lines
    assert {'p2node_nodes{state="live"} 1', "p2node_streams 1", "p2node_clients 2", "p2node_healthy 1"} <= set(lines)
    names = [line.split()[2] for line in lines if line.startswith("# TYPE")]
    sample = re.compile(rf'({"|".join(names)})(\{{(\w+="([^"\\]|\\.)*",?)+\}})? [\d.e-]+')
    assert [line for line in lines if not line.startswith("#") and not sample.fullmatch(line)] == []
    manual = (Path(__file__).parents[3] / "docs/monitoring.md").read_text()
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_it_answers_only_reads_of_its_three_paths(node):
    assert json.loads(get(node, "/health").text) == {"status": "ok", "problems": []}
    head = get(node, "/health", "HEAD")
    assert (head.status, head.text) == (200, "")
    assert (get(node, "/", "POST").status, get(node, "/page.css").status) == (405, 404)


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:9", 200), ("[::1]:80", 200), ("site.test", 421), ("127.0.0.1.site.test:80", 421), ("[", 421)],
)
def test_on_loopback_it_answers_only_to_the_names_of_this_machine(node, host, status):
    assert get(node, "/health", Host=host).status == status


def test_a_crowd_shares_one_reading(node):
    def statements():
        with p2node.connect(node.address) as db:
            return db.execute("SELECT runs FROM p2_rules WHERE rule = 'DataTuples'").fetchone()[0]

    before = statements()
    with ThreadPoolExecutor(20) as pool:
        assert {page.status for page in pool.map(get, [node] * 80, ["/", "/metrics"] * 40)} == {200}
    assert statements() - before < 40  # Unshared, there would be six for each request.


def test_broken_requests_harm_nothing(node):
    upgrade = b"GET / HTTP/1.1\r\nHost: localhost\r\nConnection: upgrade\r\nUpgrade: "
    requests = [b"", b"\xff\0\r\n\r\n", b"GET /\xff HTTP/1.1\r\n\r\n", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"x" * 99]
    requests += [upgrade + b"websocket\r\n\r\n", upgrade + b"h2c\r\nHTTP2-Settings: \xff\r\n\r\n"]
    for request in requests * (MAX_CONNECTIONS // len(requests) + 1):
        with socket.create_connection(place(page_of(node))) as connection:
            connection.sendall(request)
    assert get(node, "/health").status == 200


def test_in_a_browser_it_fits_and_refreshes_itself(node, browser):
    browser.open(f"http://{page_of(node)}/")
    assert browser.texts("#tables h3") == [NAME.strip(), "held"] and browser.texts("img") == []
    assert browser.texts("#streams td.code") == [WATCHED.replace(QUOTED, "?")]  # In double quotes, it may be a value.
    assert len(browser.texts("#ring .node.me")) == 1
    assert browser.fits(1200) and browser.fits(360)
    browser.evaluate("document.querySelector('#health').textContent = 'old'")
    eventually(lambda: browser.texts("#health") == ["ok"])
    assert browser.complaints == []


def test_a_port_alone_means_loopback():
    assert [port_or_address(text) for text in ("80", "[::]:80")] == ["127.0.0.1:80", "[::]:80"]
    for text in "70000", ":80", "localhost":
        assert "--http" in run("--http", text, status=2).output


def test_a_taken_port_is_an_error_at_the_start(nodes):
    reserved, address = nodes.reserve()
    reserved.listen()
    result = cli("--rules", "ring.olg", "--listen", "127.0.0.1:0", "--http", address, status=1)
    assert f"{address}: Address already in use; choose another address with --http" in result.stderr
    assert result.stdout == ""


def test_a_node_that_waits_to_join_says_so_and_stops_with_connections_open(nodes):
    node = nodes.launch("--rules", "ring.olg", "--http", 0, "--join", nodes.reserve()[1])
    with ExitStack() as idle:
        idle.enter_context(socket.create_connection(place(page_of(node))))
        health = get(node, "/health")
        assert (health.status, json.loads(health.text)["status"]) == (503, "starting")
        assert "waiting for an answer" in get(node, "/").text and "p2node_healthy 0" in get(node, "/metrics").text
        node.process.terminate()
        assert node.wait(3) == 0


async def test_a_client_that_stops_reading_cannot_keep_the_node_from_stopping(monkeypatch, capsys):
    monkeypatch.setattr("p2node._pages.site.status_page", lambda reading: "x" * 30_000_000)
    stopped, scope = trio.Event(), trio.CancelScope()

    async def serve(task_status):
        with scope:
            await serve_pages("127.0.0.1:0", (), lambda: None, task_status)
        stopped.set()

    async with trio.open_nursery() as nursery:
        await nursery.start(serve)
        async with await trio.open_tcp_stream(*place(re.search(r"//(\S+)/", capsys.readouterr().err)[1])) as stream:
            await stream.send_all(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert await stream.receive_some(12) == b"HTTP/1.1 200"
            await trio.testing.wait_all_tasks_blocked()
            scope.cancel()
            with trio.fail_after(WAIT_S):
                await stopped.wait()


async def test_beyond_loopback_it_answers_to_any_name(nursery):
    sent = []

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "GET", "path": "/", "headers": [(b"host", b"db.test")]}
    await Pages(Readings(nursery, lambda: None), None).admit(scope)(scope, None, send)
    assert sent[0]["status"] == 200


@pytest.mark.soak
def test_the_page_needs_no_key_on_a_node_with_tls(nodes):
    keys = nodes.folder / "keys"
    run("keygen", keys)
    node = nodes.start("--http", 0, "--tls", keys / "node")
    cli("sql", "CREATE TABLE t AS SELECT 1 AS k", "--node", node.address, "--tls", keys / "admin")
    assert 'p2node_table_rows{table="t"} 1' in get(node, "/metrics").text


@pytest.mark.soak
def test_the_page_follows_a_cluster_that_loses_its_majority(nodes, browser):
    first = nodes.start("--http", 0)
    others = [nodes.start("--join", first.address) for _ in range(2)]
    cli("sql", "CREATE TABLE t (k INTEGER PRIMARY KEY)", "--node", first.address)
    cli("status", "--wait", "--node", first.address)
    browser.open(f"http://{page_of(first)}/")
    assert browser.texts("#health") == ["ok"] and browser.texts("#ring .finger")
    for other in others:
        other.process.send_signal(signal.SIGSTOP)
        nodes.callback(other.process.send_signal, signal.SIGCONT)
    eventually(lambda: browser.texts("#tables .pill") == ["no majority"])
    assert len(browser.texts("#ring .node.silent")) == 2 and get(first, "/health").status == 503
    first.process.terminate()
    eventually(lambda: browser.evaluate("!document.getElementById('lost').hidden"))
