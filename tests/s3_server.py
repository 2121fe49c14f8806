"""A real S3 server on localhost, moto's, which records its requests and can delay or fail them."""

import logging
import threading
import time
from typing import NamedTuple
from urllib.parse import unquote

from moto.core import DEFAULT_ACCOUNT_ID
from moto.s3.models import s3_backends
from moto.server import create_backend_app
from werkzeug.serving import make_server


class Request(NamedTuple):
    method: str
    path: str
    query: str
    range: str | None


class S3Server:
    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._app, self._store = create_backend_app("s3"), s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self._server, self._counting = make_server("127.0.0.1", 0, self._serve, threaded=True), threading.Lock()
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.reset()
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def reset(self):
        self.requests, self.delay, self.under_way, self.most_at_once = [], 0, 0, 0
        self.fault = lambda request: None  # may return the HTTP status to fail with

    def close(self):
        self._server.shutdown()

    def make_bucket(self, name):
        self._store.create_bucket(name, "us-east-1")

    def put(self, url, content):
        self._store.put_object(*url.removeprefix("s3://").split("/", 1), content)

    def get(self, url):
        return self._store.get_object(*url.removeprefix("s3://").split("/", 1)).value

    def delete(self, url):
        self._store.delete_object(*url.removeprefix("s3://").split("/", 1))

    def names(self, url):
        bucket, _, prefix = f"{url.removeprefix('s3://')}/".partition("/")
        return sorted(
            key.removeprefix(prefix) for key in list(self._store.get_bucket(bucket).keys) if key.startswith(prefix)
        )

    def _serve(self, environment, respond):
        query = unquote(environment["QUERY_STRING"])
        request = Request(environment["REQUEST_METHOD"], environment["PATH_INFO"], query, environment.get("HTTP_RANGE"))
        with self._counting:
            self.requests.append(request)
            self.under_way += 1
            self.most_at_once = max(self.most_at_once, self.under_way)
            status = self.fault(request)
        time.sleep(self.delay)
        with self._counting:
            self.under_way -= 1
        if not status:
            return self._app(environment, respond)
        environment["wsgi.input"].read(int(environment.get("CONTENT_LENGTH") or 0))
        respond(f"{status} Fault", [("Content-Type", "application/xml")])
        code = "AccessDenied" if status == 403 else "InternalError"
        body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
        return [] if request.method == "HEAD" else [body.encode()]
