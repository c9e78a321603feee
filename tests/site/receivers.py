"""Real servers for notices to reach. Each can be told to hold or refuse what comes."""

import asyncio
import email.policy
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from aiosmtpd.controller import Controller

from tests.support.ports import free_port


class Receiver:
    def __init__(self):
        self.seen, self.accepted, self.refusals = [], [], []
        self.open = threading.Event()
        self.open.set()

    def receive(self, notice):
        """Gives the refusal, if one is due."""
        self.seen.append(notice)
        self.open.wait()
        if self.refusals:
            return self.refusals.pop(0)
        self.accepted.append(notice)
        return None


class MailServer(Receiver):
    def __init__(self, **options):
        super().__init__()
        self._options = options

    def __enter__(self):
        port = free_port()
        self._controller = Controller(self, "127.0.0.1", port, ready_timeout=60, **self._options)
        self._controller.start()
        self.url = f"smtp://127.0.0.1:{self._controller.port}"
        return self

    def __exit__(self, *_):
        self.open.set()
        self._controller.stop()

    async def handle_DATA(self, server, session, envelope):
        message = email.message_from_bytes(envelope.content, policy=email.policy.default)
        message.recipients = envelope.rcpt_tos
        return await asyncio.to_thread(self.receive, message) or "250 OK"


class Webhook(Receiver):
    def __enter__(self):
        receive = self.receive

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                body |= {"path": self.path, "authorization": self.headers["Authorization"]}
                self.send_response(receive(body) or 204)
                self.send_header("Location", "/elsewhere")
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        # A worker that was killed leaves a broken connection.
        self._server.handle_error = lambda *_: None
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self.url = f"http://127.0.0.1:{self._server.server_port}/hook-secret"
        return self

    def __exit__(self, *_):
        self.open.set()
        self._server.shutdown()
        self._server.server_close()
