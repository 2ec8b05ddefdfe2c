import sys

from fastlm.runtime.display import stages


def test_the_bar_of_a_quick_job_is_erased(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with stages("Reviewing", 2) as begin:
        begin("the base")
    shown = capsys.readouterr().err
    assert "the base" in shown
    assert not shown.rpartition("\r")[2]
