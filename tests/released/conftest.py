import shutil
import tarfile
from pathlib import Path

import pytest

RELEASE_DIRECTORIES = sorted(Path(__file__).parent.glob("v[0-9]*"))
collect_ignore = [directory.name for directory in RELEASE_DIRECTORIES]


def pytest_generate_tests(metafunc):
    if "docs_program" in metafunc.fixturenames:
        programs = [path for release in RELEASE_DIRECTORIES for path in sorted(release.glob("docs/*.py"))]
        metafunc.parametrize("docs_program", programs, ids=lambda path: f"{path.parents[1].name}-{path.stem}")


@pytest.fixture(scope="session", params=RELEASE_DIRECTORIES, ids=lambda directory: directory.name)
def release_directory(request):
    return request.param


@pytest.fixture(scope="session")
def extracted_fixtures(release_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp(release_directory.name)
    with tarfile.open(release_directory / "fixtures.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture
def copy_fixtures(extracted_fixtures, tmp_path):
    """Copy the corpora and the given subdirectories into the working directory, and link the others."""

    def copy_directories(*writable):
        for path in extracted_fixtures.iterdir():
            if path.is_file():
                shutil.copy(path, tmp_path)
            elif path.name in writable:
                shutil.copytree(path, tmp_path / path.name)
            else:
                (tmp_path / path.name).symlink_to(path)

    return copy_directories
