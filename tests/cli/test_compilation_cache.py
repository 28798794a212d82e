import os

import jax
import pytest

from qfleet.cli import compilation_cache


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    original = jax.config.jax_compilation_cache_dir
    yield tmp_path / "qfleet"
    jax.config.update("jax_compilation_cache_dir", original)


def test_the_oldest_entries_go_whichever_host_made_them(cache, monkeypatch):
    monkeypatch.setattr(compilation_cache, "_MOST_BYTES", 25)
    for age in range(3):
        (path := cache / f"host-{age}" / "program-cache").parent.mkdir(parents=True)
        path.write_bytes(bytes(10))
        os.utime(path, (9 - age, 9 - age))
    compilation_cache.keep_compilations()
    assert sorted(path.parent.name for path in cache.glob("*/*")) == ["host-0", "host-1"]
    assert os.path.dirname(jax.config.jax_compilation_cache_dir) == str(cache)


def test_a_cache_that_cannot_be_made_is_done_without(cache):
    cache.touch()
    before = jax.config.jax_compilation_cache_dir
    compilation_cache.keep_compilations()
    assert jax.config.jax_compilation_cache_dir == before
