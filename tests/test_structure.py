"""Rules of the code's shape that the linters do not hold."""

import ast
import shutil
import subprocess
import sys
from collections import Counter

from helpers import ROOT
from rayvec_workers import compiled

SOURCE = [*ROOT.glob("pipeline/**/*.py"), *ROOT.glob("workers/**/*.py")]


def test_no_two_classes_share_a_name():
    nodes = (node for file in SOURCE for node in ast.parse(file.read_text()).body)
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert len(names) > 100 and [name for name, count in names.items() if count > 1] == []


def test_the_kernels_cache_knows_all_that_they_are_compiled_from():
    known = {file.resolve() for file in compiled.sources()}
    assert {file.resolve() for file in SOURCE if "\n@compiled" in file.read_text()} <= known
    imports = (node for file in known for node in ast.walk(ast.parse(file.read_text())))
    modules = {node.module for node in imports if isinstance(node, ast.ImportFrom)}
    ours = {name for name in modules if name.startswith("rayvec")} - {"rayvec_workers.threads"}
    assert {(ROOT / f"workers/{name.replace('.', '/')}.py").resolve() for name in ours} <= known


def test_only_a_change_to_those_files_recompiles(tmp_path):
    unwanted = shutil.ignore_patterns("__pycache__")
    copy = shutil.copytree(
        ROOT / "workers/rayvec_workers", tmp_path / "rayvec_workers", ignore=unwanted
    )

    def digest_after_editing(*names):
        for name in names:
            (copy / name).write_text((copy / name).read_text() + "# edited\n")
        script = "from rayvec_workers.compiled import _fingerprint; print(_fingerprint())"
        return subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)

    messages = ("errors.py", "shard.py", "storage/location.py", "kernels/gpu/device.py")
    assert digest_after_editing(*messages).strip() == compiled._fingerprint()
    assert digest_after_editing("records.py").strip() != compiled._fingerprint()
