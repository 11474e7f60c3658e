import io
import shutil
import stat
import tarfile
import zipfile

import pytest
from data.trees import class_folders, labelled

from apl_gym.data import archives
from apl_gym.data.archives import unpacked
from apl_gym.data.formats import find_data
from apl_gym.errors import InputError


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("APL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def packed(path, members):
    """Write an archive of (name, content) pairs. A tar's member may be a `TarInfo`, and a zip's a `ZipInfo`."""
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members:
                archive.writestr(name, content)
        return path
    with tarfile.open(path, "w:gz" if path.suffix == ".tgz" else "w", format=tarfile.GNU_FORMAT) as archive:
        for name, content in members:
            member = tarfile.TarInfo(name) if isinstance(name, str) else name
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if not file.is_dir()}


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_an_archive_reads_like_its_folder(tmp_path, kind):
    folder = class_folders(tmp_path / "all/top", count=3)
    expected = labelled(find_data(folder, None, download=False))
    class_folders(tmp_path / "all/__MACOSX/top", count=1)
    source = find_data(shutil.make_archive(tmp_path / "pets", kind, tmp_path / "all"), None, download=False)
    assert (source.name, labelled(source)) == ("pets", expected)


def test_an_archive_is_unpacked_once_until_it_changes(tmp_path, cache):
    file = packed(tmp_path / "a.zip", [("a.png", b"1")])
    (unpacked(file) / "mark").touch()
    assert "mark" in contents(unpacked(file))
    assert contents(unpacked(packed(file, [("a.png", b"22")]))) == {"a.png": b"22"}
    assert not list(cache.rglob("mark"))


@pytest.mark.parametrize("suffix", [".zip", ".tar"])
@pytest.mark.parametrize("name", ["../out.png", "a/../../out.png", "..\\out.png"])
def test_no_name_leads_outside(tmp_path, suffix, name):
    with pytest.raises(InputError, match="would lie outside"):
        unpacked(packed(tmp_path / f"a{suffix}", [("first.png", b""), (name, b"")]))
    assert not list(tmp_path.rglob("*.png"))


def test_names_as_other_systems_write_them(tmp_path):
    file = packed(tmp_path / "a.zip", [("/x.png", b"1"), ("in\\y.png", b"2"), ("cafQQ.png", b"3"), ("thQ.png", b"4")])
    file.write_bytes(file.read_bytes().replace(b"cafQQ", "café".encode()).replace(b"thQ", "thé".encode("cp437")))
    for _ in range(2):
        with pytest.warns(UserWarning, match="not UTF-8. If 'thé.png' looks wrong"):
            assert contents(unpacked(file)) == {"x.png": b"1", "in/y.png": b"2", "café.png": b"3", "thé.png": b"4"}
    with pytest.warns(UserWarning, match="not UTF-8"):
        assert contents(unpacked(packed(tmp_path / "a.tar", [("th\udce9.png", b"4")]))) == {"thé.png": b"4"}


def test_no_link_is_made_or_followed(tmp_path):
    def link(name, kind, target):
        member = tarfile.TarInfo(name)
        member.type, member.linkname = kind, str(target)
        return member, b""

    (own := tmp_path / "own.png").write_bytes(b"own")
    links = [link("in", tarfile.SYMTYPE, tmp_path), link("b.png", tarfile.LNKTYPE, own)]
    members = [("a.png", b"1"), *links, link("copy.png", tarfile.LNKTYPE, "a.png"), ("in/own.png", b"2")]
    with pytest.warns(UserWarning, match=r"Links and devices are left out: in, b\.png"):
        found = contents(unpacked(packed(tmp_path / "a.tar", members)))
    assert (found, own.read_bytes()) == ({"a.png": b"1", "copy.png": b"1", "in/own.png": b"2"}, b"own")
    (member := zipfile.ZipInfo("b.png")).external_attr = stat.S_IFLNK << 16
    with pytest.warns(UserWarning, match="Links"):
        assert contents(unpacked(packed(tmp_path / "a.zip", [(member, str(own))]))) == {}


@pytest.mark.parametrize("suffix", [".zip", ".tgz"])
def test_unpacking_has_a_limit(tmp_path, cache, monkeypatch, suffix):
    monkeypatch.setattr(archives, "ALLOWANCE_BYTES", 0)
    with pytest.raises(InputError, match="the limit for a file of its size"):
        unpacked(packed(tmp_path / f"a{suffix}", [("a.png", b"1"), ("b.png", bytes(10**6))]))
    assert not list(cache.rglob("*.png"))


@pytest.mark.parametrize(("suffix", "kept"), [(".zip", -30), (".tgz", -6), (".tar", 1024), (".tar", 1540), (".tar", 0)])
def test_an_archive_that_is_cut_short_gives_nothing(tmp_path, cache, suffix, kept):
    file = packed(tmp_path / f"a{suffix}", [("a.png", b"1" * 9), ("b.png", b"2" * 9)])
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(InputError, match="damaged or cut short"):
        unpacked(file)
    assert not list(cache.rglob("*.png"))


def test_archives_in_an_archive_share_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "ALLOWANCE_BYTES", 10**6)
    inner = packed(tmp_path / "inner.zip", [("a.png", bytes(7 * 10**5))]).read_bytes()
    folder = unpacked(packed(tmp_path / "a.zip", [("1.zip", inner), ("2.zip", inner)]))
    assert list(contents(unpacked(folder / "1.zip"))) == ["a.png"]
    with pytest.raises(InputError, match="the limit for a file of its size"):
        unpacked(folder / "2.zip")


def test_a_tars_headers_count_before_they_are_read(tmp_path):
    header = tarfile.TarInfo("a")
    header.type, header.size = tarfile.XHDTYPE, 10**9
    (tmp_path / "a.tar").write_bytes(header.tobuf(tarfile.USTAR_FORMAT))
    with pytest.raises(InputError, match="the limit for a file of its size"):
        unpacked(tmp_path / "a.tar")


@pytest.mark.parametrize(("method", "fault"), [(zipfile.ZIP_BZIP2, "longer than it says"), (zipfile.ZIP_LZMA, "CRC")])
def test_a_zipped_file_is_no_longer_than_it_says(tmp_path, method, fault):
    with zipfile.ZipFile(file := tmp_path / "a.zip", "w", method) as archive:
        archive.writestr("a.png", b"1" * 70_001)
    assert contents(unpacked(file)) == {"a.png": b"1" * 70_001}
    (tmp_path / "b.zip").write_bytes(file.read_bytes().replace(*(n.to_bytes(4, "little") for n in (70_001, 9))))
    with pytest.raises(InputError, match=fault):
        unpacked(tmp_path / "b.zip")


def test_an_archive_may_be_packed_again_or_misnamed(tmp_path):
    inner = packed(tmp_path / "inner.zip", [("a.png", b"1")])
    assert contents(unpacked(packed(tmp_path / "a.tar", [("inner.zip", inner.read_bytes())]))) == {"a.png": b"1"}
    assert contents(unpacked(inner.rename(tmp_path / "b.tar.gz"))) == {"a.png": b"1"}
