"""Rules of the code's shape that the linters do not hold."""

import ast
import graphlib
import re
import shutil
import subprocess
import sys
from collections import Counter

import grimp
import pyarrow as pa

from helpers import ROOT, attributes_in, counts_of, prepare
from rayvec.input.tables import formats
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
        script = "from rayvec_workers.compiled import fingerprint; print(fingerprint())"
        return subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)

    messages = ("errors.py", "shard.py", "storage/location.py", "kernels/gpu/device.py")
    assert digest_after_editing(*messages).strip() == compiled.fingerprint()
    assert digest_after_editing("records.py").strip() != compiled.fingerprint()


def test_no_file_imports_itself_by_any_way_round():
    """Imports inside functions, and those for type checkers, count too."""
    graph = grimp.build_graph("rayvec", "rayvec_workers", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(SOURCE)


def test_no_folder_has_more_than_16_modules():
    sizes = Counter(file.parent for file in SOURCE if not file.name.startswith("__"))
    assert max(sizes.values()) <= 16, sizes.most_common(1)


def test_tests_patch_no_private_name():
    patching = re.compile(r'(attr|patch|object)\(\s*([\w.]+, "|f?"[\w.{}]+\.)_[a-zA-Z]\w*"')
    assert [file for file in ROOT.glob("tests/**/*.py") if patching.search(file.read_text())] == []


def test_formats_know_nothing_of_what_rows_stand_for():
    for file in ROOT.glob("pipeline/rayvec/input/tables/**/*.py"):
        assert not re.search(r"edges|group_by|attributes|input\.meaning", file.read_text()), file


NEW_FORMAT = """
import pyarrow as pa
from rayvec.input.tables import Format, TableRows
from rayvec.input.tables.labels import rows_after

def read(file, user):
    with file.seekable() as (opened, span):
        if span.start == 0:
            table = pa.ipc.open_file(opened).read_all()
            for batch in table.select(user.choose(table.schema, file.label)).to_batches():
                yield TableRows(batch, file.label, rows_after(0))

FORMATS = [Format("arrow", "Arrow", read, (".arrow",), magic=b"ARROW1")]
"""


def test_a_new_format_is_one_file_that_serves_every_kind_of_input(tmp_path, monkeypatch):
    (tmp_path / "arrow.py").write_text(NEW_FORMAT)
    monkeypatch.setattr(formats, "__path__", [*formats.__path__, str(tmp_path)])
    formats.table_formats.cache_clear()
    table = pa.table({"a": ["x", "x", "y"], "b": ["p q", "r", "r"]})
    with pa.ipc.new_file(file := tmp_path / "table", table.schema) as writer:
        writer.write_table(table)
    try:
        for name, options, expected in (
            ("text", {"column": "b"}, {"p", "q", "r"}),
            ("events", {"group_by": "a"}, {"p q", "r"}),
            ("edges", {"edges": True}, {"x", "y", "p q", "r"}),
        ):
            assert set(counts_of(prepare(file, tmp_path / name, **options))) == expected
        assert attributes_in(file, ["x"]) == {"x": ["b=p q", "b=r"], "y": ["b=r"]}
    finally:
        formats.table_formats.cache_clear()


def test_a_base_install_imports_every_module_that_needs_no_extra():
    script = """
import importlib, pkgutil, sys
sys.modules.update(dict.fromkeys("optuna torch triton gensim deltalake safetensors".split()))
import rayvec, rayvec_workers
for package in (rayvec, rayvec_workers):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if not any(part in module.name for part in (".tuning.", ".gpu.", "__main__")):
            importlib.import_module(module.name)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
