"""Running a server for the length of a test."""

import threading
from contextlib import contextmanager


@contextmanager
def in_background(server):
    """Takes any server of `socketserver`'s kind. It answers on a thread of its own, and is closed afterwards."""
    thread = threading.Thread(target=server.serve_forever, args=[0.01])
    thread.start()
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
        thread.join()
