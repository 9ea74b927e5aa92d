"""A proxy in front of Triton's HTTP port, which adds TLS, a password and faults."""

import contextlib
import http.client
import http.server
import itertools
import re
import threading


class Gateway(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def setup(self):
        super().setup()
        self.model = next(self.server.models)

    def do_GET(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        faults = self.server.faults
        fault = faults.pop(0) if faults and self.path.endswith(self.server.faulty) else None
        if self.headers["Authorization"] != self.server.password:
            self.send_error(401)
        elif fault == "hang":
            self.server.released.wait()
        elif fault == "drop":
            self.close_connection = True
        elif callable(fault):
            fault()
            self.forward(body)
        elif fault:
            self.send_error(fault)
        else:
            self.forward(body)

    do_POST = do_GET

    def forward(self, body):
        with contextlib.closing(http.client.HTTPConnection(self.server.triton)) as triton:
            path = re.sub(r"/models/m\b", f"/models/{self.model}", self.path.removeprefix("/api"))
            triton.request(self.command, path, body, self.headers)
            reply = triton.getresponse()
            content = reply.read()
        self.send_response(reply.status)
        if length := reply.headers["Inference-Header-Content-Length"]:
            self.send_header("inference-header-content-length", length)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for part in (*filter(None, (content[:9], content[9:])), b""):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def gateway(server, faults=(), password=None, tls=None, faulty="infer", models=None):
    """`faults` are applied in turn to the requests whose path ends with `faulty`.

    A fault that is a function runs before its request is forwarded. Like a load balancer, each
    connection sends the requests for the model "m" to the next of `models`.
    """
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Gateway) as proxy:
        proxy.triton, proxy.faults, proxy.password = server.address.url, list(faults), password
        proxy.faulty, proxy.released = faulty, threading.Event()
        proxy.models = models or itertools.repeat("m")
        if tls:
            proxy.socket = tls.wrap_socket(proxy.socket, server_side=True)
        threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{proxy.server_port}", proxy.faults
        finally:
            proxy.released.set()
            proxy.shutdown()
