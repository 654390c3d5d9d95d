"""Headless Chromium, driven through its debugging pipe. A test that needs it is skipped where it is not installed."""

import json
import os
import select
import shutil
import subprocess
from contextlib import suppress

import pytest

from tests.p2node.processes import WAIT_S, eventually

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
           --disable-component-update --disable-sync --no-proxy-server --remote-debugging-pipe"""


class Browser:
    def __init__(self, process):
        self._process, self._unread, self._last_id, self._session = process, b"", 0, {}
        self.complaints = []  # Uncaught exceptions, and whatever the page's policy refused.
        target = self._call("Target.createTarget", url="about:blank")
        self._session = self._call("Target.attachToTarget", flatten=True, **target)
        self._call("Log.enable")
        self._call("Runtime.enable")

    def _call(self, method, **parameters):
        self._last_id += 1
        request = {"id": self._last_id, "method": method, "params": parameters, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        while (message := self._read()).get("id") != self._last_id:
            if message.get("method") in ("Log.entryAdded", "Runtime.exceptionThrown"):
                self.complaints.append(message["params"])
        return message["result"]

    def _read(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], WAIT_S)[0], "Chromium does not answer"
            more = self._process.stdout.read(2**16)
            assert more, "Chromium has ended"
            self._unread += more
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def open(self, url):
        self._go("about:blank")  # The last page may still be complaining.
        self.complaints.clear()
        self._go(url)

    def _go(self, url):
        self._call("Page.navigate", url=url)
        eventually(lambda: self.evaluate(f"location.href == {json.dumps(url)} && document.readyState == 'complete'"))

    def evaluate(self, script):
        result = self._call("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in result, result
        return result["result"].get("value")

    def texts(self, selector):
        return self.evaluate(f"[...document.querySelectorAll('{selector}')].map(each => each.textContent.trim())")

    def click(self, selector):
        self.evaluate(f"document.querySelector('{selector}').dispatchEvent(new Event('click'))")

    def fits(self, width):
        self._call("Emulation.setDeviceMetricsOverride", width=width, height=800, deviceScaleFactor=1, mobile=False)
        return self.evaluate("document.documentElement.scrollWidth") <= width


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    flags = [*FLAGS.split(), f"--user-data-dir={tmp_path_factory.mktemp('chromium')}"]
    if os.geteuid() == 0:  # It refuses to start otherwise.
        flags.append("--no-sandbox")
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", program, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            yield Browser(process)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(WAIT_S)
            process.kill()
