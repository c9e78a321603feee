"""A real reverse proxy, nginx, in a network namespace of its own.

It can reach only Unix sockets there, and threads out here join those to loopback ports.
"""

import socket
import socketserver
import subprocess
import tempfile
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests.support.waiting import wait_until

_CONFIGURATION = """
daemon off; master_process off; user root root; pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t;
    uwsgi_temp_path t; scgi_temp_path t;
    server {{
        listen unix:{folder}/front ssl;
        ssl_certificate {certificates}/server.pem;
        ssl_certificate_key {certificates}/server-key.pem;
        location / {{ proxy_pass http://unix:{folder}/back:; }}
    }}
}}
"""


def _copy(source, target):
    with suppress(OSError):
        while data := source.recv(2**16):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


@contextmanager
def _joined(server_class, address, family, target):
    class Joint(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError), socket.socket(family) as other:
                other.connect(target)
                threading.Thread(target=_copy, args=(self.request, other), daemon=True).start()
                _copy(other, self.request)

    with server_class(address, Joint) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


@contextmanager
def running_proxy(program, certificates, port, target_port):
    """Serves HTTPS on `port`, with the files of `slotwise tls`, and passes plain HTTP on."""
    with tempfile.TemporaryDirectory(prefix="slotwise-proxy-") as name, ExitStack() as stack:
        folder = Path(name)
        configuration = folder / "nginx.conf"
        configuration.write_text(_CONFIGURATION.format(folder=folder, certificates=certificates))
        command = ["unshare", "-Urn", program, "-p", folder, "-c", configuration, "-e", "stderr"]
        process = stack.enter_context(subprocess.Popen(command))
        stack.callback(process.kill)
        wait_until(lambda: (folder / "front").exists() or process.poll() is not None)
        assert process.poll() is None, "nginx exited"
        front = ("127.0.0.1", port), socket.AF_UNIX, f"{folder}/front"
        back = f"{folder}/back", socket.AF_INET, ("127.0.0.1", target_port)
        stack.enter_context(_joined(socketserver.ThreadingTCPServer, *front))
        stack.enter_context(_joined(socketserver.ThreadingUnixStreamServer, *back))
        yield
