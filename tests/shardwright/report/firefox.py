"""Drives a stock Firefox through Marionette, its own WebDriver protocol. Playwright needs a fork.

A message is its length, a colon and JSON: [0, id, command, parameters], or [1, id, error, result].
"""

import contextlib
import json
import shutil
import socket
import subprocess
import time

PROGRAM = shutil.which("firefox-esr") or shutil.which("firefox")
TAB, ENTER, ESCAPE, RIGHT, DOWN = "\ue004", "\ue007", "\ue00c", "\ue014", "\ue015"
_PREFERENCES = {"marionette.port": 0, "network.dns.disabled": True}  # so that it calls nobody


class Firefox:
    def __init__(self, stream):
        self._stream = stream
        self._read()  # its greeting
        self.ask("NewSession")

    def _read(self):
        length = b"".join(iter(lambda: self._stream.read(1) or b":", b":"))
        return json.loads(self._stream.read(int(length)))

    def ask(self, command, **parameters):
        message = json.dumps([0, 0, f"WebDriver:{command}", parameters]).encode()
        self._stream.write(b"%d:%s" % (len(message), message))
        self._stream.flush()
        _, _, error, result = self._read()
        assert not error, error
        return result.get("value") if isinstance(result, dict) else result

    def open(self, page, width, fragment=""):
        """In a frame, since a window can't be as narrow as a phone."""
        outer = page.with_suffix(".frame.html")
        size = f"width={width} height=820 style=border:0"
        outer.write_text(f'<body style=margin:0><iframe {size} src="{page.name}{fragment}">')
        self.ask("SetWindowRect", width=1400, height=1000)
        self.ask("Navigate", url=outer.as_uri())
        self.ask("SwitchToFrame", id=0)
        self.wait_for("'ready' in document.documentElement.dataset")

    def value(self, expression):
        return self.ask("ExecuteScript", script=f"return {expression}", args=[])

    def text(self, selector):
        return self.value(f"document.querySelector({selector!r}).textContent")

    def wait_for(self, expression):
        _wait(lambda: self.value(expression), expression)

    def click(self, selector):
        (element,) = self.ask("FindElement", using="css selector", value=selector).values()
        self.ask("ElementClick", id=element)

    def press(self, keys):
        strokes = [{"type": way, "value": key} for key in keys for way in ("keyDown", "keyUp")]
        self.ask("PerformActions", actions=[{"type": "key", "id": "keys", "actions": strokes}])

    def tab_to(self, selector):
        for _ in range(120):
            self.press(TAB)
            if self.value(f"document.activeElement.matches({selector!r})"):
                return
        raise AssertionError(f"Tab doesn't reach {selector}")


def _wait(condition, what):
    end = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < end, f"no {what}"
        time.sleep(0.05)


@contextlib.contextmanager
def started(profile):
    lines = (f"user_pref({json.dumps(k)}, {json.dumps(v)});\n" for k, v in _PREFERENCES.items())
    (profile / "user.js").write_text("".join(lines))
    line = [PROGRAM, "--headless", "--marionette", "--no-remote", "--profile", profile]
    with subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            port = profile / "MarionetteActivePort"
            _wait(lambda: port.exists() and port.read_text(), "port from Firefox")
            with socket.create_connection(("127.0.0.1", int(port.read_text())), 120) as link:
                yield Firefox(link.makefile("rwb"))
        finally:
            process.terminate()
