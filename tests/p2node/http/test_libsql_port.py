"""Who may use the port of --libsql, on real nodes."""

import json
import ssl
from contextlib import closing
from http.client import HTTPConnection, HTTPSConnection

import pytest

import p2node
from tests.p2node.commands import run
from tests.p2node.processes import WAIT_S, Nodes, cli, eventually


class Secure:
    """A node with tokens and HTTPS. Its own certificate stands in for the operator's."""

    def __init__(self, nodes):
        keys = self.keys = nodes.folder / "keys"
        run("keygen", keys)
        https = "--libsql-cert", keys / "node/certificate.pem", "--libsql-key", keys / "node/key.pem"
        self.node = nodes.start("--tls", keys / "node", "--libsql", 0, *https, "--allow-host", "db.test")
        self.context = ssl.create_default_context(cafile=keys / "ca/authority.pem")
        self.context.check_hostname = False

    def connect(self):
        return closing(HTTPSConnection(self.node.libsql.removeprefix("https://"), timeout=WAIT_S, context=self.context))

    def bearer(self, name):
        return {"Authorization": f"Bearer {run('keygen', self.keys, '--token', name).stdout.strip()}"}

    def post(self, sql, headers):
        with self.connect() as connection:
            return post(connection, sql, headers)


def post(connection, sql, headers, baton=None):
    body = {"baton": baton, "requests": [{"type": "execute", "stmt": {"sql": sql}}]}
    connection.request("POST", "/v2/pipeline", json.dumps(body), headers)
    response = connection.getresponse()
    return response.status, json.load(response)


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("libsql")) as nodes:
        secure = Secure(nodes)
        eventually(lambda: secure.post("CREATE TABLE t (k)", secure.bearer("admin"))[0] == 200)
        yield secure


def test_a_token_has_the_grants_of_its_name_until_that_is_revoked(secure):
    admin, shop = secure.bearer("admin"), secure.bearer("shop")
    assert [secure.post("SELECT 1", each)[0] for each in ({}, {"Authorization": "Bearer x"})] == [401, 401]
    assert "permission denied" in str(secure.post("SELECT * FROM t", shop))
    secure.post("GRANT SELECT ON t TO shop", admin)
    assert secure.post("SELECT * FROM t", shop)[1]["results"][0]["type"] == "ok"
    with secure.connect() as watch:
        watch.request("GET", "/v3/events?sql=SELECT+k+FROM+t", headers=shop)
        events = watch.getresponse()
        secure.post("REVOKE CERTIFICATE shop", admin)
        assert events.status == 200 and b"revoked" in events.read()
    assert secure.post("SELECT * FROM t", shop)[0] == 401
    assert "eyJ" not in "".join(secure.node.log)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://site.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:3000"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}, 403),
        ({"Host": "site.test", "Origin": "https://site.test"}, 421),
        ({"Host": "DB.test:443", "X-Forwarded-For": "192.0.2.1"}, 200),
        ({"Host": "localhost.:1"}, 200),
    ],
)
def test_web_pages_are_refused_and_a_named_proxy_is_not(secure, headers, status):
    assert secure.post("SELECT 1", secure.bearer("admin") | headers)[0] == status


def test_a_node_without_tokens_refuses_proxies_and_lets_a_transaction_end_as_it_stops(nodes):
    node = nodes.start("--libsql", 0)
    with p2node.connect(node.address, autocommit=True) as db:
        db.execute("CREATE TABLE t (k)")
    with closing(HTTPConnection(node.libsql.removeprefix("http://"), timeout=WAIT_S)) as connection:
        assert post(connection, "SELECT 1", {"X-Forwarded-For": "192.0.2.1"})[0] == 403
        baton = None
        for sql in "BEGIN", "INSERT INTO t VALUES (1)":
            baton = post(connection, sql, {}, baton)[1]["baton"]
        node.process.terminate()
        eventually(lambda: post(connection, "SELECT 1", {})[0] == 503)
        assert post(connection, "COMMIT", {}, baton)[1]["results"][0]["type"] == "ok"
    assert node.wait() == 0


def test_a_node_that_waits_to_join_says_so(nodes):
    node = nodes.launch("--libsql", 0, "--join", nodes.reserve()[1])
    with closing(HTTPConnection(eventually(lambda: node.libsql).removeprefix("http://"), timeout=WAIT_S)) as connection:
        status, body = post(connection, "SELECT 1", {})
    assert status == 503 and "joining" in body["message"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--libsql", "0.0.0.0:0"], "needs --tls with keys from p2node keygen, so that requests need tokens, and --li"),
        (["--libsql", 0, "--allow-host", "db.test"], "whoever reaches the proxy"),
        (["--libsql", 0, "--rules", "ring.olg"], "these rules have no database"),
        (["--libsql", 0, "--libsql-cert", __file__], "cannot serve HTTPS"),
    ],
)
def test_what_is_unsafe_or_cannot_work_is_refused_at_the_start(options, message):
    assert message in cli("--temporary", "--listen", "127.0.0.1:0", *options, status=1).stderr


def test_the_ports_of_a_cluster_must_not_overlap():
    assert "10000 to 10002, which run into --libsql" in run("cluster", "--libsql", 10002, status=2).output
