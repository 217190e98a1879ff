"""Every file that defines tests is collected."""

import re

import pytest


def test_every_file_with_tests_is_collected(pytestconfig):
    if pytestconfig.args_source != pytest.Config.ArgsSource.TESTPATHS:
        pytest.skip("only part of the suite was requested")
    expected = {
        path
        for path in pytestconfig.rootpath.glob("tests/**/*.py")
        if re.search(r"^\s*def test_", path.read_text(encoding="utf-8"), re.MULTILINE)
    }
    assert sorted(expected - pytestconfig.collected_paths) == []
