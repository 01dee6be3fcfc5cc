from accelshim.store.cache import Cache


def test_show_verify_and_clear(accelshim, tmp_path):
    cache = Cache(tmp_path / "my cache é")
    cache.put("program", "a", bytes(2**20))
    cache.put("program", "b", b"b")
    cache.put("kernels", "c", b"c")
    (notes := cache.folder / "notes.entry").write_text("mine")
    where = ("--cache-dir", cache.folder)

    shown = " ".join(accelshim("cache", *where).out.split())
    assert "kernels 1 entry (0.0 MB) program 2 entries (1.0 MB) in all 3 entries" in shown
    assert accelshim("cache", "verify", *where).status == 0

    (damaged := cache.entries()[0]).write_bytes(b"cut")
    result = accelshim("cache", "verify", *where)
    assert result.status == 1
    assert damaged.name in result.out

    assert "Removed 3 entries" in accelshim("cache", "clear", *where).out
    assert list(cache.folder.iterdir()) == [notes]


def test_looking_at_an_absent_cache_does_not_create_it(accelshim, tmp_path):
    for action in ("show", "verify", "clear"):
        assert "0 entries" in accelshim("cache", action, "--cache-dir", "absent").out
    assert not list(tmp_path.iterdir())


def test_a_folder_that_anyone_can_write_to_is_refused(accelshim, tmp_path):
    tmp_path.chmod(0o777)
    result = accelshim("cache", "--cache-dir", tmp_path)
    assert result.status == 2
    assert "Anyone can write" in result.err
