import errno
import os
import stat
import tempfile
import warnings

import pytest

from eagerlayout.config import cache

pytestmark = pytest.mark.filterwarnings("error")

FOLDER_MODE = 0o755 if os.geteuid() == 0 else 0o700


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("EAGERLAYOUT_CACHE_DIR", str(tmp_path / "a" / "cache"))
    return tmp_path / "a" / "cache"


@pytest.fixture(autouse=True)
def fallback(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"eagerlayout-{os.geteuid()}"


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("umask", [0o000, 0o077])
def test_folder_is_empty_and_only_roots_is_readable_to_others(root, umask):
    before = os.umask(umask)
    try:
        folder = cache.directory("kernels")
    finally:
        os.umask(before)
    assert folder == root / "kernels"
    assert mode(folder) == mode(root) == mode(root.parent) == FOLDER_MODE
    assert mode(cache.directory("builds")) == 0o700
    assert not list(folder.iterdir())


def test_default_follows_xdg(tmp_path, monkeypatch):
    monkeypatch.setenv("EAGERLAYOUT_CACHE_DIR", " ")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache.directory("native") == tmp_path / "xdg/eagerlayout/native"
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert cache.directory("native") == tmp_path / ".cache/eagerlayout/native"


def test_a_copied_folder_is_closed_to_other_writers(root):
    (root / "native").mkdir(parents=True)
    (root / "native").chmod(0o775)
    assert mode(cache.directory("native")) == FOLDER_MODE


def test_the_chosen_folder_keeps_its_mode(root):
    root.mkdir(0o700, parents=True)
    cache.directory("native")
    assert mode(root) == 0o700


@pytest.mark.parametrize("kind", ["group-writable", "world-writable", "link", "pipe"])
def test_only_a_plain_protected_file_is_opened(tmp_path, kind):
    path, sound = tmp_path / "entry", tmp_path / "sound"
    cache.write_atomically(sound, b"code")
    with cache.open_trusted(sound) as file:
        assert file.read() == b"code"
    if kind == "link":
        path.symlink_to(sound)
    elif kind == "pipe":
        os.mkfifo(path, 0o600)
    else:
        sound.rename(path).chmod(0o664 if kind == "group-writable" else 0o646)
    with pytest.raises(OSError, match=r"another user|symbolic links"):
        cache.open_trusted(path)


def test_a_folder_deleted_during_a_run_comes_back():
    cache.directory("kernels").rmdir()
    assert cache.directory("kernels").is_dir()


def test_unusable_root_falls_back_with_one_warning(root, fallback):
    root.parent.write_text("a file where a folder should be")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        folders = [cache.directory("native"), cache.directory("kernels")]
    assert folders == [fallback / "native", fallback / "kernels"]
    assert mode(fallback) == 0o700
    assert len(caught) == 1
    assert "EAGERLAYOUT_CACHE_DIR" in str(caught[0].message)
    assert cache.existing("native") == [fallback / "native"]


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_read_only_or_full_folder_can_still_be_read(root, fallback, monkeypatch, code):
    cache.directory("native")
    create = tempfile.TemporaryFile

    def refuse(dir, **options):
        if root in dir.parents:
            raise OSError(code, os.strerror(code))
        return create(dir=dir, **options)

    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    assert cache.existing("native") == [root / "native"]
    with pytest.warns(RuntimeWarning, match=os.strerror(code)):
        assert cache.directory("native") == fallback / "native"


def test_folder_that_anyone_can_write_to_is_not_used(root, fallback):
    cache.directory("native").chmod(0o777)
    assert cache.existing("native") == []
    with pytest.warns(RuntimeWarning, match="every user"):
        assert cache.directory("native") == fallback / "native"


def test_folder_of_another_user_is_not_used(monkeypatch):
    someone_else = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: someone_else)
    with pytest.warns(RuntimeWarning, match="another user.*nothing will be cached"):
        assert cache.directory("native") is None


def test_fallback_does_not_follow_a_link(tmp_path, root, fallback):
    root.parent.touch()
    (tmp_path / "elsewhere/native").mkdir(parents=True)
    fallback.symlink_to(tmp_path / "elsewhere")
    assert cache.existing("native") == []
    with pytest.warns(RuntimeWarning):
        assert cache.directory("native") is None


def test_looking_creates_nothing(tmp_path):
    assert cache.all_existing() == []
    assert not list(tmp_path.iterdir())


def test_write_replaces_the_file(tmp_path):
    cache.write_atomically(tmp_path / "entry", b"old")
    cache.write_atomically(tmp_path / "entry", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"new"]


def test_interrupted_write_keeps_the_old_file_and_leaves_no_litter(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    cache.write_atomically(tmp_path / "entry", b"old")
    monkeypatch.setattr(os, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        cache.write_atomically(tmp_path / "entry", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
