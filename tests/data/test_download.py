"""Downloads of the named sets, from a server on this machine."""

import dataclasses
import hashlib
import io
import shutil
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from data import trees
from torchvision import datasets

from apl_gym.data import download
from apl_gym.data.formats import find_data
from apl_gym.data.named import NAMED_SETS
from apl_gym.errors import InputError

LOADERS = {
    "dtd": datasets.DTD,
    "pets": datasets.OxfordIIITPet,
    "eurosat": datasets.EuroSAT,
    "flowers102": datasets.Flowers102,
    "caltech101": datasets.Caltech101,
    "aircraft": datasets.FGVCAircraft,
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(name := self.path[1:])
        body, fault = self.server.files[name], self.server.faults.pop(name, None)
        if fault == "missing":
            return self.send_error(404)
        if fault != "silent":
            self.send_response(200)
            if fault != "cut without a length":
                self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[::-1] if fault == "garbled" else body[:-6] if fault else body)
        if fault in ("silent", "stalled"):
            self.server.done.wait()

    def log_message(self, *_):
        pass


def tar_of(folder, *names):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        for name in names:
            archive.add(folder / name, name)
    return content.getvalue()


def published_files(name, folder):
    """Pack a made-up set as its publishers pack the real one."""
    folder = trees.named_set(folder, name, "torchvision") / NAMED_SETS[name].download.folder
    everything = [path.name for path in folder.iterdir()]
    if name == "pets":
        return [tar_of(folder, "images"), tar_of(folder, "annotations")]
    if name == "flowers102":
        return [tar_of(folder, "jpg"), *((folder / file).read_bytes() for file in ("imagelabels.mat", "setid.mat"))]
    if name == "caltech101":
        (inner := folder / "outer/caltech-101/101_ObjectCategories.tar.gz").parent.mkdir(parents=True)
        inner.write_bytes(tar_of(folder, *everything))
        folder /= "outer"
    if name in ("eurosat", "caltech101"):
        return [Path(shutil.make_archive(f"{folder}-packed", "zip", folder)).read_bytes()]
    return [tar_of(folder, *everything)]


@pytest.fixture
def serve(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.faults, server.done = [], {}, threading.Event()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

    def serve(name):
        real = NAMED_SETS[name].download
        names = [url.rpartition("/")[2] for url in real.files]
        server.files = dict(zip(names, published_files(name, tmp_path / "published"), strict=True))
        files = {
            f"http://127.0.0.1:{server.server_port}/{file}": md5 and hashlib.md5(server.files[file]).hexdigest()
            for file, md5 in zip(names, real.files.values(), strict=True)
        }
        local = dataclasses.replace(NAMED_SETS[name], download=dataclasses.replace(real, files=files))
        monkeypatch.setitem(NAMED_SETS, name, local)
        return server

    yield serve
    server.done.set()
    server.shutdown()
    server.server_close()


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"}


def assert_downloads_whole(name, tmp_path):
    find_data(name, tmp_path / "root", download=True)
    assert files_in(tmp_path / "root") == files_in(trees.named_set(tmp_path / "expected", name, "torchvision"))


@pytest.mark.parametrize("name", LOADERS)
def test_the_files_are_those_that_torchvision_downloads(name, tmp_path, monkeypatch):
    asked = {}

    def note(url, download_root, md5=None, **_):
        asked[url] = md5
        assert Path(download_root) == tmp_path / NAMED_SETS[name].download.folder

    for function in ("download_and_extract_archive", "download_url"):
        monkeypatch.setattr(f"{LOADERS[name].__module__}.{function}", note, raising=False)
    with pytest.raises((RuntimeError, FileNotFoundError)):
        LOADERS[name](tmp_path, download=True)
    if any("drive.google.com" in url for url in asked):
        pytest.skip("this older torchvision has addresses that later ones gave up")
    assert asked == NAMED_SETS[name].download.files


@pytest.mark.parametrize("name", LOADERS)
def test_an_absent_set_is_downloaded_once_beside_the_users_files(name, serve, tmp_path):
    server = serve(name)
    for root in ("expected", "root"):
        trees.write_lines(mine := tmp_path / root / trees.LAYOUTS[name][2] / "mine.txt", ["kept"])
    with pytest.raises(InputError, match="will download it"):
        find_data(name, tmp_path / "root", download=False)
    for _ in range(2):
        assert_downloads_whole(name, tmp_path)
    assert (server.requests, mine.read_text()) == (list(server.files), "kept\n")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("missing", "Not Found"),
        ("silent", "sent nothing for 0.3 s"),
        ("stalled", "sent nothing for 0.3 s"),
        ("cut", "closed 6 bytes before the end"),
        ("garbled", "checksum"),
    ],
)
def test_a_failed_download_keeps_the_archives_that_had_finished(fault, message, serve, tmp_path, monkeypatch):
    server, staging = serve("pets"), tmp_path / "root/.download-pets"
    staging.mkdir(parents=True)
    (staging / "images.tar.gz").write_bytes(server.files["images.tar.gz"])
    server.faults["annotations.tar.gz"] = fault
    with monkeypatch.context() as patch:
        patch.setattr(download, "STALL_SECONDS", 0.3 if "nothing" in message else 60)
        with pytest.raises(InputError, match=f"annotations.tar.gz failed: .*{message}"):
            find_data("pets", tmp_path / "root", download=True)
    assert files_in(tmp_path / "root") == {Path(".download-pets/images.tar.gz")}
    assert_downloads_whole("pets", tmp_path)
    assert server.requests == ["annotations.tar.gz"] * 2


@pytest.mark.parametrize("fault", ["cut", "cut without a length", "garbled"])
def test_a_broken_file_without_a_published_checksum_is_not_kept(fault, serve, tmp_path):
    server = serve("aircraft")
    server.faults = dict.fromkeys(server.files, fault)
    with pytest.raises(InputError, match=r"before the end|was damaged"):
        find_data("aircraft", tmp_path / "root", download=True)
    assert not files_in(tmp_path / "root")
    assert_downloads_whole("aircraft", tmp_path)


def test_a_full_disk_costs_no_download_and_what_a_kill_leaves_is_not_used(serve, tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    server = serve("pets")
    with monkeypatch.context() as patch:
        patch.setattr(tarfile.TarFile, "extractall", full)
        with pytest.raises(InputError, match="No space left"):
            find_data("pets", tmp_path / "root", download=True)
    for leftover in ("images.tar.gz.partial", "unpacked/oxford-iiit-pet/images/half.jpg"):
        trees.write_lines(tmp_path / "root/.download-pets" / leftover, ["half"])
    assert_downloads_whole("pets", tmp_path)
    assert server.requests == list(server.files)
