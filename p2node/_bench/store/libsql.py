"""Statements by libSQL's protocol, sent as its JavaScript client sends them: each opens a stream and closes it."""

import http.client
import json
from typing import Any

from p2node._bench.harness.command import require
from p2node._bench.store.http_client import TIMEOUT_S

PIPELINE = "/v2/pipeline"


def pipeline(sql: str, *texts: str) -> object:
    arguments = [{"type": "text", "value": text} for text in texts]
    statement = {"sql": sql, "args": arguments, "named_args": [], "want_rows": True}
    return {"requests": [{"type": "execute", "stmt": statement}, {"type": "close"}]}


def first_column(answer: Any) -> list[str]:
    result = answer["results"][0]
    require(result["type"] == "ok", f"the node answered {result}")
    return [row[0]["value"] for row in result["response"]["result"]["rows"]]


class StandardHttpClient:
    """Python's own, which shows what a slower client adds."""

    def __init__(self, address: str) -> None:
        self._connection = http.client.HTTPConnection(address, timeout=TIMEOUT_S)
        self.close = self._connection.close

    def post(self, path: str, value: object) -> Any:
        self._connection.request("POST", path, json.dumps(value).encode(), {"Content-Type": "application/json"})
        response = self._connection.getresponse()
        body = response.read()
        require(response.status == 200, f"the node answered {body[:500]!r}")
        return json.loads(body)
