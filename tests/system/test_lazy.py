import importlib
import sys

from qfleet.system.lazy import deferring


def test_a_deferred_module_is_imported_when_its_user_first_needs_it(tmp_path, monkeypatch):
    (tmp_path / "dear.py").write_text("class Kind: ...\nanswer = 42\n")
    (tmp_path / "its_user.py").write_text("import dear\ndef ask(x: dear.Kind): return dear.answer")
    monkeypatch.syspath_prepend(tmp_path)
    with deferring("dear"):
        user = importlib.import_module("its_user")
    assert "dear" not in sys.modules
    assert user.ask(None) == 42
    real = sys.modules["dear"]
    with deferring("dear"):
        assert importlib.import_module("dear") is real
    assert sys.modules["dear"] is real
