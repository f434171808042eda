"""What the agent sends, as a server of the test's own hears it."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from gpuledger.api.protocol import CLOCK_HEADER
from harness.daemons import GPULEDGER, Daemon
from harness.waiting import until

REVOKED = "ab" * 32


def test_each_call_has_the_nodes_clock_and_reports_give_revocations_back(machine):
    heard = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            heard.append((self.path.rpartition("/")[2], self.headers[CLOCK_HEADER], body))
            pulse = {"position": 1, "hash": "0" * 64, "time": "2026-01-01T00:00:00Z", "interval": 1}
            is_first_beat = self.path.endswith("poll") and not beats.is_set()
            news = {"report_needed": is_first_beat, "revoked": [REVOKED] * is_first_beat}
            time.sleep(body.get("wait", 0))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(pulse | news).encode())
            if is_first_beat:
                beats.set()

    def reports():
        return [body.get("revoked") for call, _, body in heard if call == "report"]

    beats, began = threading.Event(), time.time()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        settings = {"GPULEDGER_URL": f"http://127.0.0.1:{server.server_port}"}
        agent = Daemon(
            [*GPULEDGER, "agent", *machine.node_flags("--enforce", "none")],
            machine.environment | settings | {"GPULEDGER_TOKEN": "any"},
            machine.directory / "agent.log",
            lambda: True,
        )
        machine.daemons.append(agent)
        try:
            agent.start()
            until(lambda: [REVOKED] in reports())
            agent.kill()
            before = len(reports())
            agent.start()
            assert until(lambda: reports()[before:])[-1] == [REVOKED]
        finally:
            server.shutdown()
    assert all(began < float(clock) < time.time() + 1 for _, clock, _ in heard)
