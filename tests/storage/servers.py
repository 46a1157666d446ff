"""Real servers on loopback, whose requests can be counted, delayed and failed."""

import contextlib
import logging
import threading

# Set before any client is made, so that none looks for an endpoint or keys elsewhere.
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


class Server:
    """`before` is called with each request's method and path, and may give a status."""

    def __init__(self, application):
        self._application = application
        self.reset()

    def reset(self):
        self.requests, self.sent, self.before = [], 0, lambda method, path: None

    def __call__(self, environ, respond):
        request = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        self.requests.append(request)
        if status := self.before(*request):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            respond(status, [("Content-Length", "0")])
            return []
        body = list(self._application(environ, respond))
        self.sent += sum(map(len, body)) * (".data-" in request[1])
        return body


@contextlib.contextmanager
def serving(application):
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = Server(application)
    with make_server("127.0.0.1", 0, server, threaded=True) as listener:
        server.url = f"http://127.0.0.1:{listener.server_port}"
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            listener.shutdown()


def moto():
    from moto.server import create_backend_app

    return serving(create_backend_app("s3"))
