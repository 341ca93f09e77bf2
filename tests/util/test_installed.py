from nbgpu._util.installed import is_installed_file


def test_pip_target_folders_hold_installed_packages_beside_the_users_modules(tmp_path, monkeypatch):
    (tmp_path / "tool-1.0.dist-info").mkdir()
    (tmp_path / "tool-1.0.dist-info" / "RECORD").write_text("tool/core.py,sha256=x,1\nsingle.py,sha256=x,1\n")
    monkeypatch.syspath_prepend(tmp_path)
    files = ["tool/core.py", "single.py", "mine.py", "toolbox/core.py"]
    assert [is_installed_file(str(tmp_path / file)) for file in files] == [True, True, False, False]
