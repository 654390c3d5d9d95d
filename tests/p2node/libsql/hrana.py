"""A client of libSQL's protocol that shares no code with the product."""

import base64
import http.client
import json
import re

from tests.p2node.processes import WAIT_S, eventually

CLOSE, AUTOCOMMIT = {"type": "close"}, {"type": "get_autocommit"}


def start(nodes, *arguments):
    node = nodes.start("--libsql", "127.0.0.1:0", *arguments)
    node.http = eventually(lambda: re.search(r"libSQL at http://([^/]+)", "\n".join(list(node.log))))[1]
    return node


def written(value):
    if isinstance(value, bytes):
        return {"type": "blob", "base64": base64.b64encode(value).decode()}
    kind = {type(None): "null", int: "integer", float: "float", str: "text"}[type(value)]
    return {"type": kind, "value": str(value) if kind == "integer" else value}


def read(value):
    if value["type"] == "blob":
        return base64.b64decode(value["base64"] + "==")
    return int(value["value"]) if value["type"] == "integer" else value.get("value")


def stmt(sql, *args, **named):
    named_args = [{"name": name, "value": written(value)} for name, value in named.items()]
    return {"sql": sql, "args": list(map(written, args)), "named_args": named_args}


def execute(sql, *args, **named):
    return {"type": "execute", "stmt": stmt(sql, *args, **named)}


def rows(result):
    return [tuple(map(read, row)) for row in result["rows"]]


class Failed(Exception):
    """Its text is the code, then the message."""

    def __init__(self, error):
        super().__init__(f"{error['code']}: {error['message']}")


class Stream:
    def __init__(self, node, token=None):
        self.http, self.baton = http.client.HTTPConnection(node.http, timeout=WAIT_S), None
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}

    def send(self, path, **body):
        self.http.request("POST", path, json.dumps(body).replace("Infinity", "1e999"), self.headers)

    def post(self, path, **body):
        self.send(path, **body)
        response = self.http.getresponse()
        if response.status != 200:
            raise Failed(json.load(response))
        return response

    def pipeline(self, *requests):
        """Each response, or each error."""
        answer = json.load(self.post("/v3/pipeline", baton=self.baton, requests=requests))
        self.baton = answer["baton"]
        return [each.get("response") or each["error"] for each in answer["results"]]

    def ask(self, request):
        (answer,) = self.pipeline(request)
        if "code" in answer:
            raise Failed(answer)
        return answer.get("result", answer)

    def run(self, sql, *args, **named):
        return self.ask(execute(sql, *args, **named))

    def query(self, sql, *args, **named):
        return rows(self.run(sql, *args, **named))

    def script(self, sql):
        self.ask({"type": "sequence", "sql": sql})

    def cursor(self, *texts):
        response = self.post("/v3/cursor", baton=self.baton, batch={"steps": [{"stmt": stmt(sql)} for sql in texts]})
        self.baton = json.loads(response.readline())["baton"]
        return map(json.loads, response)


def events_in(response):
    for line in response:
        if line.startswith(b"event: "):
            yield line[7:-1].decode(), json.loads(response.readline().removeprefix(b"data: "))
