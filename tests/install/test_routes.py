"""Each way of installing ruda, into a clean virtual environment outside the checkout, where it then does real work."""

import os
import shutil
import subprocess
import sys
import tarfile
import wave
from pathlib import Path

import pytest

from tests.support.chat_models import save_tiny_chat_model
from tests.support.processes import ROOT
from tests.support.wheels import BELOW, build

pytestmark = pytest.mark.install

# Each version gets a route and some parts. All of them get the wheel.
ROUTES = [
    ("wheel", "3.11"),
    ("wheel", "3.12"),
    ("wheel", "3.13"),
    ("sdist", "3.12"),
    ("git", "3.13"),
    ("editable", "3.11"),
]
PARTS = {"core": "3.13", "kernels": "3.12", "prim": "3.13", "dnn": "3.12", "fft": "3.13", "torch": "3.11"}


def run(*command, cwd=None, typed="", **variables):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    words = list(map(str, command))
    done = subprocess.run(words, cwd=cwd, env=env, input=typed, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def interpreter(version):
    """One on the PATH, or of pyenv's. A shim of pyenv's is on the PATH even where it does not run."""
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    for found in (*pyenv.glob(f"versions/{version}.*/bin/python"), shutil.which(f"python{version}")):
        if found and subprocess.run([found, "-c", ""], capture_output=True, check=False).returncode == 0:
            return found
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"python{version} is not installed")


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    return build(ROOT, tmp_path_factory.mktemp("sdist"), "sdist")


@pytest.fixture
def sources(sdist, tmp_path):
    """A copy of the checkout."""
    with tarfile.open(sdist) as archive:
        archive.extractall(tmp_path / "sources", filter="data")
    return next((tmp_path / "sources").iterdir())


@pytest.fixture
def try_out(tmp_path, tmp_path_factory):
    """Installs, does the work of some parts, and gives the folder that `ruda.core` came from."""

    def install_and_work(version, requirements, parts):
        run(interpreter(version), "-m", "venv", "--without-pip", tmp_path / "venv")
        python = tmp_path / "venv/bin/python"
        run(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile", *requirements)
        work, cache = (
            shutil.copy(Path(__file__).with_name("work.py"), tmp_path),
            tmp_path_factory.getbasetemp() / "cache",
        )
        return Path(run(python, "-I", work, *parts, cwd=tmp_path, RUDA_CACHE_DIR=str(cache)))

    yield install_and_work
    shutil.rmtree(tmp_path / "venv", ignore_errors=True)


@pytest.mark.parametrize("part", [*reversed(PARTS)])
def test_a_part_works_with_only_the_layers_below_it(part, sources, try_out, tmp_path):
    layers = [*BELOW[part], part]
    wheels = [
        f"{build(sources / 'packages' / name, tmp_path / name)}{'[cpu]' * (name == 'kernels')}" for name in layers
    ]
    assert try_out(
        PARTS[part], wheels + ["torch==2.13.0"] * (part == "torch"), layers + ["--check"] * (part == "kernels")
    ).is_relative_to(tmp_path / "venv")


@pytest.mark.parametrize(("route", "version"), ROUTES)
def test_the_bundle_works(route, version, sdist, sources, try_out, tmp_path):
    if route == "git":
        author = "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"
        for command in (["init"], ["add", "."], [*author, "commit", "--message", "Sources"]):
            run("git", *command, cwd=sources)
    requirements = {
        "wheel": lambda: [f"{build(sources, tmp_path / 'wheel')}[cpu]"],
        "sdist": lambda: [f"{sdist}[cpu]"],
        # An older pip wants a host in every URL.
        "git": lambda: [f"ruda[cpu] @ git+file://localhost{sources}"],
        "editable": lambda: ["--editable", f"{sources}[cpu]"],
    }[route]()
    work = [*BELOW, *["--check"] * ((route, version) == ROUTES[0])]
    assert try_out(version, requirements, work).is_relative_to(sources if route == "editable" else tmp_path / "venv")


def test_make_demo_works_and_so_does_every_example_in_its_environment(sources, tmp_path):
    """It has the newest libraries that the extra allows. In the suite's own, transformers holds some back."""
    python, tried = sources / ".venv-demo/bin/python", {"classify"}
    variables = {"RUDA_CACHE_DIR": str(tmp_path / "cache"), "PIP_COMPILE": "0"}

    def example(name, *args, typed=""):
        tried.add(name)
        return run(python, f"examples/{name}.py", *args, cwd=sources, typed=typed, **variables)

    labels = run("make", "--silent", "demo", f"PYTHON={sys.executable}", cwd=sources, **variables)
    assert "Egyptian cat" in labels
    # What transformers' GPT-2 writes.
    assert example("generate", "One, two, three,", "--tokens", 3) == "One, two, three, four, five"
    with wave.open(str(tmp_path / "saw.wav"), "wb") as sound:
        sound.setparams((1, 1, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(range(256)) * 16)
    assert "7 × 513" in example("spectrogram", tmp_path / "saw.wav")
    assert "3 steps" in example("flow", tmp_path / "flow.png", "--size", 32, "--steps", 3)
    run(python, "-m", "pip", "install", "--quiet", "--editable", ".[examples,torch]", cwd=sources, **variables)
    assert "Accuracy on 360 held-out digits" in example("train", "--epochs", 1)
    run(python, "-m", "pip", "install", "--quiet", "transformers", "peft", **variables)
    model = save_tiny_chat_model(tmp_path / "model")
    assert len(example("chat", "--model", model, "--tokens", 4, typed="1 2 3\n").split()) == 4
    assert "Step 1 of 1" in example("finetune", "--model", model, "--steps", 1, "--tokens", 1)
    assert tried == {path.stem for path in sources.glob("examples/*.py") if "__main__" in path.read_text("utf-8")}
    shutil.rmtree(sources / ".venv-demo")
