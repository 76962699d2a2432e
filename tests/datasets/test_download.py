"""Against a server on localhost, which each test starts."""

import dataclasses
import gzip
import hashlib
import http.server
import pathlib
import socket
import threading

import pytest

from tests.datasets.fixtures import GREY, write_idx
from tests.support import close, output_of, start_python
from tfgradkit.datasets import mnist, mnist_arrays
from tfgradkit.datasets.download import Remote, fetch

CONTENT = b"hello\n"
SHA256 = "5891b5b522d5df086d0ff0b110fbd9d21bb4fc7163af34d08286a2e846f6be03"
GIT_SHA1 = "ce013625030ba8dba906f756967f9e9ca394464a"  # From `git hash-object`.


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        _, mirror, name = self.path.split("/")
        self.server.requests.append(mirror)
        if mirror == "gone":
            return self.send_error(404)
        if mirror == "together":
            self.server.both.wait(120)
        content = self.server.files[name]
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write({"cut": content[:3], "wrong": content[::-1]}.get(mirror, content))

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("TFGRADKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.files, running.requests, running.both = {"file": CONTENT}, [], threading.Barrier(2)
        running.mirrors = lambda *names: tuple(
            f"http://127.0.0.1:{running.server_port}/{n}/" for n in names
        )
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


@pytest.mark.parametrize(
    "digest", [{"sha256": SHA256}, {"git_sha1": GIT_SHA1}], ids=["sha256", "git"]
)
def test_bad_mirrors_leave_nothing_and_a_good_one_is_used_once(digest, server, tmp_path):
    bad = Remote("file", server.mirrors("gone", "cut", "wrong"), **digest)
    with pytest.raises(OSError, match="(?s)path=.*gone/file.*cut/file.*wrong/file"):
        fetch(bad)
    assert not list((tmp_path / "cache").iterdir())
    good = dataclasses.replace(bad, mirrors=server.mirrors("wrong", "good"))
    assert fetch(good) == fetch(good) == str(tmp_path / "cache/file")
    assert server.requests.count("good") == 1
    (tmp_path / "cache/file").write_bytes(b"damaged")
    fetch(good)
    assert (tmp_path / "cache/file").read_bytes() == CONTENT


def test_offline_the_error_gives_the_address(server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        mirror = f"http://127.0.0.1:{closed.getsockname()[1]}/"
        with pytest.raises(OSError, match=f"(?s)path=.*{mirror}file"):
            fetch(Remote("file", (mirror,), SHA256))


def test_two_processes_may_start_at_once(server, tmp_path):
    remote = Remote("file", server.mirrors("together"), SHA256)
    program = f"from tfgradkit.datasets.download import *; print(open(fetch({remote})).read())"
    processes = [start_python("-c", program) for _ in range(2)]
    assert [output_of(process).strip() for process in processes] == ["hello"] * 2
    assert [file.name for file in (tmp_path / "cache").iterdir()] == ["file"]


def test_mnist_downloads_what_it_needs(server, tmp_path, monkeypatch, capsys):
    folder = write_idx(tmp_path / "served", lambda name: name + ".gz", zipped=True)
    server.files = {file.name: file.read_bytes() for file in folder.iterdir()}
    remotes = [
        Remote(r.name, server.mirrors("good"), hashlib.sha256(server.files[r.name]).hexdigest())
        for r in mnist.REMOTES["idx"]
    ]
    monkeypatch.setitem(mnist.REMOTES, "idx", remotes)
    close(list(mnist_arrays()), GREY, 0)
    assert len(server.requests) == 2
    assert "100%" in capsys.readouterr().err


def test_the_published_hashes_are_those_of_the_real_files(data_folder):

    for remote in mnist.REMOTES["idx"]:
        assert (
            hashlib.sha256(pathlib.Path(data_folder, "mnist", remote.name).read_bytes()).hexdigest()
            == remote.sha256
        )
    for remote in mnist.REMOTES["amat"]:
        packed = pathlib.Path(data_folder, "binarized_mnist", remote.name + ".gz").read_bytes()
        assert hashlib.sha256(gzip.decompress(packed)).hexdigest() == remote.sha256
