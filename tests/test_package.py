"""The package as a whole: what it ships, imports and documents."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import planted
import pytest
import tiny

import cogex
from cogex.cli import main

ROOT = Path(__file__).parent.parent
_WITHOUT_TORCH = """
import sys
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *args: None if name == "torch" else find(name, *args)
from cogex.cli import main
main()
"""


def python(*args, cwd):
    return subprocess.run(
        [sys.executable, *map(str, args)], capture_output=True, text=True, cwd=cwd
    )


def test_the_wheel_holds_every_file_of_the_source(tmp_path):
    """The other tests use an editable install, which finds files that setup.cfg does not list."""
    source = tmp_path / "source"
    for marker in ROOT.glob("*/__init__.py"):
        folder = marker.parent
        shutil.copytree(folder, source / folder.name, ignore=shutil.ignore_patterns("__pycache__"))
    for file in [*ROOT.glob("*.py"), ROOT / "py.typed", ROOT / "data_catalog.yaml"]:
        shutil.copy(file, source)
    files = [path for path in source.rglob("*") if path.is_file()]
    expected = {f"cogex/{file.relative_to(source).as_posix()}" for file in files}

    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    script = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    built = python("-c", script, cwd=source)
    assert built.returncode == 0, built.stderr

    (wheel,) = source.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if name.startswith("cogex/")}
    assert shipped == expected


def test_help_imports_no_numeric_library(tmp_path):
    script = (
        "import sys, cogex.cli\n"
        "for name in ['--help', *cogex.cli.main.commands]:\n"
        "    cogex.cli.main([name, '--help'], standalone_mode=False)\n"
        "print(*sys.modules, file=sys.stderr)"
    )
    run = python("-c", script, cwd=tmp_path)
    assert run.stdout.count("Usage:") == 1 + len(main.commands)
    heavy = {"dask", "matplotlib", "numpy", "pandas", "pyarrow", "scipy", "torch", "xarray", "zarr"}
    assert not heavy & set(run.stderr.split())


@pytest.mark.slow
def test_analyses_need_no_torch_and_extraction_names_its_extra(tmp_path):
    data = planted.questions(train=20, test=8)
    planted.answers(planted.store(tmp_path / "store", data), data, ["1"] * 8)
    before = planted.snapshot(tmp_path / "store")
    gap = python("-c", _WITHOUT_TORCH, "gap", "store", "--plot", "layers.png", cwd=tmp_path)
    assert gap.returncode == 0, gap.stderr
    assert (tmp_path / "layers.png").read_bytes().startswith(b"\x89PNG")
    assert planted.snapshot(tmp_path / "store") == before
    answer = python("-c", _WITHOUT_TORCH, "answer", "model", "store", cwd=tmp_path)
    assert answer.returncode == 1
    assert answer.stderr.startswith("Error:")
    assert 'pip install ".[extract]"' in answer.stderr


@pytest.mark.slow
def test_a_finished_study_is_reported_again_without_torch(tmp_path):
    tiny.save(tmp_path / "model")
    planted.jsonl(tmp_path / "toy.jsonl", planted.questions(train=10, test=5))
    (tmp_path / "study.yaml").write_text(
        """
        checkpoints: [./model]
        datasets: [toy.jsonl]
        strategies: [direct]
        trace: {strategy: zero-shot, max_new_tokens: 3}
        method: pca
        analyses: none
        """
    )
    report = cogex.run_study(tmp_path / "study.yaml").report
    report.unlink()
    shutil.rmtree(tmp_path / "study/cache")
    again = python("-c", _WITHOUT_TORCH, "run", "study.yaml", cwd=tmp_path)
    assert again.returncode == 0, again.stderr
    assert "could not be checked" in report.read_text(encoding="utf-8")


def test_every_public_name_is_documented():
    pytest.importorskip("torch")
    assert all(getattr(cogex, name).__doc__ for name in cogex.__all__)
