"""Errors cross between processes, so each must survive pickling."""

import importlib
import pickle
import pkgutil

import pytest

import rayvec
import rayvec_workers
from rayvec.cluster.placement import UnschedulableError


def our_errors():
    for package in (rayvec, rayvec_workers):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not module.name.endswith("__main__") and ".kernels." not in module.name:
                for value in vars(importlib.import_module(module.name)).values():
                    is_error = isinstance(value, type) and issubclass(value, BaseException)
                    if is_error and value.__module__ == module.name:
                        yield value


@pytest.mark.parametrize("kind", list(our_errors()))
def test_every_error_pickles(kind):
    error = (
        kind("The cause.", [{"CPU": 2}], {"a": "b"}) if kind is UnschedulableError else kind("x")
    )
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (kind, str(error), vars(error))
