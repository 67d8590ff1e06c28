import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ktbench.data import download, official
from ktbench.data.read import read_responses
from ktbench.errors import KtbenchError
from tests.data.logs import HEADER

CONTENT = f"{HEADER}\n1,A,u,p,1_13,1\n".encode()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests += 1
        if server.status is None:
            server.finished.wait()
            return
        self.send_response(server.status)
        self.send_header("Content-Length", str(server.length or len(server.content)))
        self.end_headers()
        self.wfile.write(server.content)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(status=200, content=CONTENT, length=None, requests=0)
        server.finished = threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        known = official.OfficialFile(len(CONTENT), hashlib.sha256(CONTENT).hexdigest())
        monkeypatch.setitem(official.OFFICIAL_FILES, "collapsed", known)
        monkeypatch.setattr(download, "URL", f"http://127.0.0.1:{server.server_port}/file")
        monkeypatch.setenv("KTBENCH_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.finished.set()
        server.shutdown()


def test_downloads_once_with_terms_and_progress(server, tmp_path, capsys):
    path = download.official_file()
    shown = capsys.readouterr()
    assert shown.out == ""
    assert all(text in shown.err for text in ("not to pass it on", "Koedinger", "100%"))
    assert path.parent == tmp_path / "cache"
    assert read_responses(path).official == "collapsed"
    assert download.official_file() == path
    assert (server.requests, capsys.readouterr().err) == (1, "")


def test_damaged_copy_is_replaced():
    download.official_file().write_bytes(CONTENT[::-1])
    assert download.official_file().read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"status": 404}, "answered 404"),
        ({"content": b"<html>Quota exceeded</html>"}, "checksum"),
        ({"length": 10_000}, "connection failed"),
        ({"status": None}, "timed out"),
    ],
)
def test_failure_says_where_to_get_the_file(server, tmp_path, monkeypatch, fault, cause):
    vars(server).update(fault)
    if server.status is None:
        monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.1)
    with pytest.raises(KtbenchError, match=f"{cause}.*assistmentsdata.*--data FILE"):
        download.official_file()
    assert not list((tmp_path / "cache").iterdir())


def test_unusable_cache_folder_is_named(tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(KtbenchError, match="KTBENCH_CACHE"):
        download.official_file()
