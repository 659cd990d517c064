"""Downloads from a server on loopback that misbehaves."""

import hashlib
import io
import random
import tarfile
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from mart.data.__main__ import main
from mart.data.sources.download import Archive, carla_archives, download
from mart.errors import UserError

PICTURE = random.Random(0).randbytes(30_000)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        fault = server.faults.pop(0) if server.faults else None
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.starts.append(start)
        if fault == "error":
            self.send_error(503)
            return
        start = 0 if fault == "no ranges" else start
        body = server.content[start:]
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(server.content) - 1}/*")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(
            {"cut": body[:5000], "stall": body[:5000], "wrong": body[::-1]}.get(fault, body)
        )
        if fault == "stall":
            self.wfile.flush()
            server.released.wait(30)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.faults, server.starts, server.released = [], [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


def offer(server, *extra_members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name in ("train/rgb/1.png", "val/rgb/2.png"):
            member = tarfile.TarInfo(name)
            member.size = len(PICTURE)
            tar.addfile(member, io.BytesIO(PICTURE))
        for member in extra_members:
            tar.addfile(member)
    server.content = buffer.getvalue()
    return Archive(
        "both_1", len(server.content), hashlib.sha256(server.content).hexdigest(), ("train", "val")
    )


def fetch(server, archive, folder):
    download([archive], folder, source=server.url, timeout_s=1, retry_wait_s=0)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(
    ("faults", "starts"),
    [
        ([], [0]),
        (["cut", "stall", "error"], [0, 5000, 10000, 10000]),
        (["cut", "no ranges"], [0, 5000]),
    ],
)
def test_goes_on_where_it_was_cut_off(faults, starts, server, tmp_path):
    archive, server.faults = offer(server), list(faults)
    for _ in range(2):  # the second call finds everything in place
        fetch(server, archive, tmp_path / "data")
    assert server.starts == starts
    assert names(tmp_path / "data") == ["train", "val"]
    assert (tmp_path / "data/val/rgb/2.png").read_bytes() == PICTURE


def test_the_users_files_in_the_folder_stay(server, tmp_path):
    archive, data = offer(server), tmp_path / "data"
    (data / "val").mkdir(parents=True)
    for name in ("notes.md", "val/mine.png"):
        (data / name).write_text("mine")
    with pytest.raises(UserError, match="val holds other data"):
        fetch(server, archive, data)
    (data / "val").rename(data / "own")
    fetch(server, archive, data)
    assert [(data / name).read_text() for name in ("notes.md", "own/mine.png")] == ["mine"] * 2


def test_giving_up_keeps_what_came(server, tmp_path):
    archive, server.faults = offer(server), ["cut", *["error"] * 4]
    with pytest.raises(UserError, match=r"503.*Run this again"):
        fetch(server, archive, tmp_path)
    fetch(server, archive, tmp_path)
    assert server.starts[-1] == 5000


def test_wrong_bytes_are_thrown_away(server, tmp_path):
    archive, server.faults = offer(server), ["wrong"]
    with pytest.raises(UserError, match="sha256"):
        fetch(server, archive, tmp_path / "data")
    assert names(tmp_path / "data") == []


@pytest.mark.parametrize(
    ("name", "kind"), [("../../out", tarfile.REGTYPE), ("val/link", tarfile.SYMTYPE)]
)
def test_unpacking_stays_inside_and_leaves_no_half_folder(name, kind, server, tmp_path):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = kind, "../../.."
    with pytest.raises(UserError, match="can't be unpacked safely"):
        fetch(server, offer(server, member), tmp_path / "data")
    assert names(tmp_path) == ["cwd", "data"]
    assert not any(path.is_dir() for path in (tmp_path / "data").iterdir())


def test_versions_do_not_mix_and_space_is_checked_first(server, tmp_path):
    archive = offer(server)
    fetch(server, archive, tmp_path / "data")
    with pytest.raises(UserError, match="must not mix"):
        fetch(server, replace(archive, name="both_2"), tmp_path / "data")
    with pytest.raises(UserError, match="GB free"):
        fetch(server, replace(archive, size=10**18), tmp_path / "other")
    assert server.starts == [0]


def test_the_command_chooses_archives(server, tmp_path, capsys):
    assert [each.name for each in carla_archives(["val", "dev"])] == [
        "train_val_1.0.0",
        "dev_2.0.1",
    ]
    server.content = bytes(carla_archives(["dev"], "1.0.0")[0].size)
    options = "--splits", "dev", "--dev-version", "1.0.0", "--source", server.url
    assert main(["download", "carla_over_obj_det", str(tmp_path), *options]) == 2
    assert "carla_over_od_dev_1.0.0.tar.gz gave other bytes" in capsys.readouterr().err
