"""Check that a wheel contains every file of the package, which an editable install would not reveal."""

import configparser
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_setup_cfg_includes_every_package_file():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    package_directories = dict(
        line.split(" = ") for line in setup["options"]["package_dir"].strip().splitlines()
    )
    packaged = set()
    for package in setup["options"]["packages"].split():
        directory = ROOT / package_directories.get(package, package.replace(".", "/"))
        for pattern in ["*.py", *filter(None, setup["options.package_data"].get(package, "").split(", "))]:
            packaged.update(directory.glob(pattern))
    present = {
        path
        for directory in package_directories.values()
        for path in (ROOT / directory).rglob("*.*")
        if path.is_file()
    }
    assert {
        path for path in present - packaged if "__pycache__" not in path.parts and path.suffix != ".md"
    } == set()
