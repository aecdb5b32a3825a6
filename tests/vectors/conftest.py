import pytest

from helpers import train_inline


@pytest.fixture(scope="session")
def run(corpus_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train_inline(corpus_file, folder)
    return folder
