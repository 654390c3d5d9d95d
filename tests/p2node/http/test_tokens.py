"""`p2node keygen --token`, and what a node's keys make of its tokens."""

import time

import jwt
import pytest

from p2node._keys.tokens import Verifier
from p2node._wire import Rejected
from tests.p2node.commands import run


@pytest.fixture
def keys(tmp_path):
    run("keygen", tmp_path / "keys")
    return tmp_path / "keys"


def token(keys, name, *options):
    return run("keygen", keys, "--token", name, *options).stdout.strip()


def test_a_token_has_the_role_of_its_name_and_an_end(keys):
    verify = Verifier(keys / "node").verify
    run("keygen", keys, "--client", "analyst")
    for name, role in ("admin", "admin"), ("analyst", "client"), ("keyless", "client"), ("ca", "client"):
        assert verify(token(keys, name)) == ((role, name), pytest.approx(time.time() + 30 * 86400, abs=60))
    fresh = token(keys, "migrations", "--admin", "migrations", "--expires", "15m")
    assert verify(fresh) == (("admin", "migrations"), pytest.approx(time.time() + 900, abs=60))


def test_a_token_that_was_good_expires(keys, monkeypatch):
    verify, text = Verifier(keys / "node").verify, token(keys, "shop")
    end = verify(text).expires_at
    monkeypatch.setattr("time.time", lambda: end)
    with pytest.raises(Rejected, match="expired"):
        verify(text)


def test_only_the_authority_makes_tokens(keys, tmp_path):
    run("keygen", tmp_path / "other")
    claims = {"aud": "p2node", "sub": "admin", "role": "admin", "exp": 2**40}
    head, _, signature = token(keys, "shop").split(".")
    wrong = [
        token(tmp_path / "other", "admin"),
        jwt.encode(claims, (keys / "node/key.pem").read_text(), "ES256"),
        jwt.encode(claims, None, "none"),
        jwt.encode(claims, "x" * 32, "HS256"),
        f"{head}.{token(keys, 'admin').split('.')[1]}.{signature}",
        *("", "..", "\xff.\xff.\xff"),
    ]
    for text in wrong:
        with pytest.raises(Rejected):
            Verifier(keys / "node").verify(text)


def test_keygen_says_why_it_makes_no_token(keys, tmp_path):
    assert "a node's key" in run("keygen", keys, "--token", "node", status=1).output
    assert "cannot be a key's name" in run("keygen", keys, "--token", "../admin", status=1).output
    assert "first run p2node keygen" in run("keygen", tmp_path / "none", "--token", "a", status=1).output
    assert "such as 15m" in run("keygen", keys, "--token", "a", "--expires", "30", status=2).output
    assert "is for --token" in run("keygen", keys, "--client", "a", "--expires", "1d", status=2).output
