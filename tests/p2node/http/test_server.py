"""The HTTP server under clients that are slow, silent or many, with a small application of its own."""

from functools import partial

import pytest
import trio
import trio.testing

from p2node._http.asgi import Refusal
from p2node._http.connection import IDLE_S, MAX_BODIES, REQUEST_S, STALL_S, Connection, Site
from p2node._http.port import Port
from p2node._network.log import Problems
from tests.p2node.processes import place

LIMIT = 200_000


def request(path="/", body=b"", extra=""):
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n{extra}\r\n".encode() + body


class Echo:
    def __init__(self):
        self.running = 0
        self.site = Site("the port", self.admit, 2, LIMIT, Problems())

    def admit(self, scope):
        if scope["path"] == "/refused":
            raise Refusal(401, "no")
        return self.answer

    async def answer(self, scope, receive, send):
        body, path = (await receive())["body"], scope["path"]
        if path == "/fault":
            raise KeyError("oops")
        headers = [(b"content-length", b"%d" % len(body))] if path == "/" else []
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        self.running += 1
        try:
            while path == "/endless":
                await send({"type": "http.response.body", "body": b"x" * 1000, "more_body": True})
            if path == "/quiet":
                assert await receive() == {"type": "http.disconnect"}
            if path == "/":
                await send({"type": "http.response.body", "body": body})
        finally:
            self.running -= 1


@pytest.fixture
def echo():
    return Echo()


@pytest.fixture
def connect(nursery, echo):
    def connect(pair=trio.testing.memory_stream_pair):
        async def serve():
            async with theirs:
                await Connection(theirs, echo.site).serve()

        ours, theirs = pair()
        nursery.start_soon(serve)
        return ours

    return connect


async def ask(stream, data):
    await stream.send_all(data)
    return await stream.receive_some()


async def rest(stream):
    with trio.fail_after(IDLE_S + 1):
        return b"".join([data async for data in stream])


async def test_a_connection_outlasts_a_load_balancers_idle_time(connect, autojump_clock):
    stream = connect()
    for word in b"one", b"two":
        assert (await ask(stream, request(body=word))).endswith(word)
        await trio.sleep(600)
    assert await rest(stream) == b""


async def test_requests_that_are_sent_together_are_answered_in_order(connect, autojump_clock):
    stream = connect()
    offer = "Connection: Upgrade\r\nUpgrade: h2c\r\n"
    await stream.send_all(request(extra=offer) + request(body=b"<1>") + request("/", b"<2>", "Connection: close\r\n"))
    answers = await rest(stream)
    assert answers.count(b"HTTP/1.1 200") == 3 and b"<1>HTTP" in answers and answers.endswith(b"<2>")


@pytest.mark.parametrize("start", [b"GET / HTTP/1.1\r\nX: ", request(body=b"x" * 999)[:-990]])
async def test_a_slow_sender_is_cut_off(connect, autojump_clock, nursery, start):
    async def dribble():
        while True:
            await trio.sleep(1)
            await stream.send_all(b"x")

    stream = connect()
    await ask(stream, request())
    began = trio.current_time()
    await stream.send_all(start)
    nursery.start_soon(dribble)
    assert await rest(stream) == b"" and trio.current_time() - began == pytest.approx(REQUEST_S, abs=0.1)
    nursery.cancel_scope.cancel()


async def test_a_reader_that_stalls_or_leaves_ends_its_answer(connect, autojump_clock, echo):
    stalled, leaving = connect(trio.testing.lockstep_stream_pair), connect()
    await ask(stalled, request("/endless"))
    await ask(leaving, request("/quiet"))
    await trio.sleep(STALL_S - 1)
    assert echo.running == 2
    await trio.sleep(IDLE_S * 2)
    assert echo.running == 1
    await leaving.aclose()
    await trio.sleep(1)
    assert echo.running == 0


async def test_a_task_that_still_listens_does_not_take_the_next_request(connect, autojump_clock, echo, nursery):
    async def answer(scope, receive, send):
        async def read_then_listen():
            message = await receive()
            nursery.start_soon(receive)
            await trio.sleep(pause)
            return message

        await echo.answer(scope, read_then_listen, send)

    echo.site.admit = lambda scope: answer
    stream = connect()
    for pause in 0, 1, 0, 0, 1:
        assert (await ask(stream, request(body=b"<%d>" % pause))).endswith(b"<%d>" % pause)


async def test_an_answer_that_breaks_off_does_not_look_whole(connect, autojump_clock):
    stream = connect()
    await stream.send_all(request("/broken") + request())
    answer = await rest(stream)
    assert answer.count(b"HTTP/1.1") == 1 and b"chunked" in answer and not answer.endswith(b"0\r\n\r\n")


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (request("/refused", b"x" * 9, "Expect: 100-continue\r\n")[:-9], 401),
        (request("/fault"), 500),
        (request(body=b"x" * (LIMIT + 1))[:200], 413),
        (b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n" + (b"400\r\n%1024d\r\n" % 0) * 200, 413),
        (request(extra="X: " + "x" * 200_000 + "\r\n"), 431),
        (b"\xff\0\r\n\r\n", 400),
    ],
    ids=range(6),
)
async def test_a_refusal_ends_the_connection_and_frees_the_body(connect, autojump_clock, echo, data, status):
    stream = connect()
    await stream.send_all(data)
    assert (await rest(stream)).startswith(b"HTTP/1.1 %d" % status) and echo.site.held_bytes == 0


async def test_large_bodies_share_a_limit_and_small_ones_still_pass(connect, autojump_clock):
    large = request(body=b"x" * LIMIT)
    holders = [connect() for _ in range(MAX_BODIES)]
    for stream in holders:
        await stream.send_all(large[:-1])
    await trio.sleep(1)
    assert b" 503 " in await ask(connect(), large) and b" 200 " in await ask(connect(), request(body=b"x" * 99))
    await holders[0].aclose()
    await trio.sleep(1)
    assert b" 200 " in await ask(connect(), large)


async def test_at_a_full_port_idle_connections_make_way_and_busy_ones_stay(nursery, echo, monkeypatch):
    monkeypatch.setattr("p2node._http.port._GRACE_S", 0.02)
    monkeypatch.setattr("p2node._http.port._PATIENCE_S", 0.2)
    port = Port("127.0.0.1:0", "--port")
    nursery.start_soon(port.serve, echo.site)
    dial = partial(trio.open_tcp_stream, *place(port.url.split("/")[2]))
    async with await dial() as busy, await dial() as idle:
        await ask(busy, request("/quiet"))
        await ask(idle, request())
        async with await dial() as newcomer:
            assert b" 200 " in await ask(newcomer, request("/quiet")) and await rest(idle) == b""
            async with await dial() as refused:
                assert b"limit of 2 HTTP connections" in await ask(refused, request())
            assert echo.running == 2
