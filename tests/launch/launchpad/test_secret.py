"""The file that holds a run's secret."""

import pytest

from qfleet.errors import InputError
from qfleet.launch.launchpad.secret import make_secret_file, read_secret

SECRET = b"correct horse battery staple"


def test_a_made_secret_is_random_and_for_its_owner_only(tmp_path):
    paths = [tmp_path / "new" / name for name in "ab"]
    for path in paths:
        make_secret_file(path)
        assert path.stat().st_mode & 0o777 == 0o600
    assert len({read_secret(path) for path in paths}) == 2
    assert sorted((tmp_path / "new").iterdir()) == paths


@pytest.mark.parametrize("saved", [b"%s", b"%s\n", b"\xef\xbb\xbf%s\r\n", b"\n  %s \n\n"])
def test_an_editor_does_not_change_the_secret(tmp_path, saved):
    (tmp_path / "secret").write_bytes(saved % SECRET)
    assert read_secret(tmp_path / "secret") == SECRET


@pytest.mark.parametrize("saved", [b"", b" " * 40, b"hunter2\n", b"x" * 10**6], ids=len)
def test_what_is_too_short_or_long_is_refused(tmp_path, saved):
    (tmp_path / "secret").write_bytes(saved)
    with pytest.raises(InputError, match="must hold 16 to 4096 characters"):
        read_secret(tmp_path / "secret")


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read --secret-file .* Is a directory"):
        read_secret(tmp_path)
