"""Headless Chromium, on a folder that is served to it alone."""

import os
import queue
import signal
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from tests.support.built import require

FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


def visit(folder, visitor):
    """Opens `visitor`, which is HTML, beside the folder's files. Returns the text that it posts."""
    require("chromium")
    (folder / "visitor.html").write_text(visitor)
    seen = queue.Queue()

    class Handler(SimpleHTTPRequestHandler):
        def do_POST(self):
            seen.put(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = ["chromium", *FLAGS, f"--user-data-dir={folder / 'profile'}"]
        command += ["--no-sandbox"] * (os.geteuid() == 0)
        command.append(f"http://127.0.0.1:{server.server_port}/visitor.html")
        with subprocess.Popen(command, start_new_session=True) as browser:
            try:
                return seen.get(timeout=120)
            finally:
                os.killpg(browser.pid, signal.SIGKILL)
                server.shutdown()
