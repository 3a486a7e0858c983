"""The wheels of the bundle and of each part: what they hold, and what they ask for."""

import configparser
import email
import zipfile

import pytest
from packaging.requirements import Requirement

from ruda.core import __version__
from tests.support.processes import ROOT, ruda
from tests.support.wheels import BELOW, build

pytestmark = pytest.mark.host


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    projects = {"bundle": ROOT} | {part: ROOT / "packages" / part for part in BELOW}
    paths = {name: build(project, tmp_path_factory.mktemp(name)) for name, project in projects.items()}
    return {name: zipfile.ZipFile(path) for name, path in paths.items()}


def contents(wheel):
    return {name: wheel.read(name) for name in wheel.namelist() if ".dist-info/" not in name}


def sources(part):
    tree = ROOT / "packages" / part / "src"
    sources = (path for suffix in ("py", "pyi") for path in tree.glob(f"ruda/{part}/**/*.{suffix}"))
    found = {path.relative_to(tree).as_posix(): path.read_bytes() for path in sources}
    return found | {f"ruda/{part}/py.typed": b""}


def record(wheel, file):
    (name,) = (name for name in wheel.namelist() if name.endswith(f".dist-info/{file}"))
    return wheel.read(name).decode()


def metadata(wheel):
    return email.message_from_string(record(wheel, "METADATA"))


def requirements(wheel, siblings):
    found = map(Requirement, metadata(wheel).get_all("Requires-Dist", []))
    return {requirement for requirement in found if requirement.name.startswith("ruda") == siblings}


def test_every_package_is_checked_here():
    assert {path.parent.name for path in ROOT.glob("packages/*/pyproject.toml")} == BELOW.keys()


@pytest.mark.parametrize("part", BELOW)
def test_a_part_holds_its_own_sources_and_py_typed_and_nothing_else(part, wheels):
    assert contents(wheels[part]) == sources(part)
    assert metadata(wheels[part])["Name"] == f"ruda-{part}"


def test_the_bundle_holds_every_part_and_nothing_else(wheels):
    assert contents(wheels["bundle"]) == {name: text for part in BELOW for name, text in sources(part).items()}


@pytest.mark.parametrize("part", BELOW)
def test_a_part_pins_the_layers_below_it_exactly(part, wheels):
    assert metadata(wheels[part])["Version"] == __version__
    assert requirements(wheels[part], siblings=True) == {Requirement(f"ruda-{p}=={__version__}") for p in BELOW[part]}


def test_the_command_reports_the_version_of_the_wheel(wheels):
    assert ruda("--version").stdout == f"ruda {metadata(wheels['bundle'])['Version']}\n"


def test_every_requirement_has_a_lower_bound(wheels):
    for requirement in requirements(wheels["bundle"], siblings=False):
        assert any(each.operator == ">=" for each in requirement.specifier), requirement


def test_the_bundle_needs_what_the_parts_need_and_asks_no_index_for_them(wheels):
    own = {r for r in requirements(wheels["bundle"], siblings=False) if "examples" not in str(r.marker)}
    assert own == set().union(*(requirements(wheels[part], siblings=False) for part in BELOW))
    assert not requirements(wheels["bundle"], siblings=True)


@pytest.mark.parametrize("name", ["bundle", "kernels"])
def test_both_routes_install_the_command(name, wheels):
    entry_points = configparser.ConfigParser()
    entry_points.read_string(record(wheels[name], "entry_points.txt"))
    assert dict(entry_points["console_scripts"]) == {"ruda": "ruda.kernels._cli:main"}
