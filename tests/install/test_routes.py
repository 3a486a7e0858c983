"""Each way of installing ruda, into a clean virtual environment outside the checkout, where it then does real work."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import tarfile
import tomllib
import wave
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.cuda_sim.run import PYCUDA
from tests.support.processes import ROOT
from tests.support.wheels import BELOW, build

pytestmark = pytest.mark.install

OWN = "{}.{}".format(*sys.version_info)
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
# Each version gets the wheel, another route and some parts. The suite's own can borrow PyTorch.
ROUTES = [
    *(("wheel", version) for version in sorted({"3.11", "3.12", "3.13", OWN})),
    ("git", OWN),
    ("sdist", "3.12"),
    ("editable", "3.13"),
]
PARTS = dict(core="3.13", kernels="3.12", prim="3.13", dnn="3.12", fft="3.13", array="3.12", torch=OWN)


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


def needs(requirement):
    """The installed distribution that meets it, and those that this needs in turn."""
    distribution = importlib.metadata.distribution(requirement.name)
    yield distribution
    for each in map(Requirement, distribution.requires or ()):
        if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in ("", *requirement.extras)):
            yield from needs(each)


@pytest.fixture(scope="module")
def lend_torch(tmp_path_factory):
    """PyTorch takes minutes to install. This shows a virtual environment the suite's, and only what that needs."""
    folder = tmp_path_factory.mktemp("torch")
    tops = {each.locate_file(file.parts[0]) for each in needs(Requirement("torch")) for file in each.files}
    for top in tops:
        if top.name != "..":
            (folder / top.name).symlink_to(top)
    # pip leaves alone what lies outside the environment.
    return lambda python: (next(python.parents[1].glob("lib/*/site-packages")) / "torch.pth").write_text(str(folder))


@pytest.fixture
def new_python(tmp_path):
    def create(version):
        run(interpreter(version), "-m", "venv", "--without-pip", tmp_path / "venv")
        return tmp_path / "venv/bin/python"

    yield create
    shutil.rmtree(tmp_path / "venv", ignore_errors=True)


def install(python, *arguments, cwd=None):
    run(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile", *arguments, cwd=cwd)


def work(python, *arguments):
    """Runs `work.py` beside the environment, and gives the folder that `ruda.core` came from."""
    folder = python.parents[2]
    return Path(run(python, "-I", shutil.copy(Path(__file__).with_name("work.py"), folder), *arguments, cwd=folder))


def try_examples(python, sources, folder):
    """Those besides `classify.py` that need only the extra `examples`."""
    # What transformers' GPT-2 writes.
    written = run(python, "examples/generate.py", "One, two, three,", "--tokens", 3, cwd=sources)
    assert written == "One, two, three, four, five"
    with wave.open(str(folder / "saw.wav"), "wb") as sound:
        sound.setparams((1, 1, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(range(256)) * 16)
    assert "7 × 513" in run(python, "examples/spectrogram.py", folder / "saw.wav", cwd=sources)
    assert "3 steps" in run(python, "examples/flow.py", folder / "flow.png", "--size", 32, "--steps", 3, cwd=sources)


# The two long tests begin each half of the list, so that two workers start on them.
def test_make_demo_works_and_so_does_every_example_in_its_environment(sources, lend_torch, tmp_path):
    """It has the newest libraries that the extra allows. In the suite's own, transformers holds some back."""
    python = sources / ".venv-demo/bin/python"
    labels = run("make", "--silent", "demo", f"PYTHON={sys.executable}", cwd=sources, PIP_COMPILE="0")
    assert "Egyptian cat" in labels
    try_examples(python, sources, tmp_path)
    lend_torch(python)
    install(python, "--editable", ".[examples,torch]", cwd=sources)
    assert "Accuracy on 360 held-out digits" in run(python, "examples/train.py", "--epochs", 1, cwd=sources)
    install(python, "transformers", "peft")
    save = "import sys; from tests.support.chat_models import save_tiny_chat_model as save; save(sys.argv[1])"
    run(python, "-c", save, model := tmp_path / "model", cwd=sources)
    reply = run(python, "examples/chat.py", "--model", model, "--tokens", 4, cwd=sources, typed="1 2 3\n")
    assert len(reply.split()) == 4
    options = "--model", model, "--steps", 1, "--tokens", 1
    assert "Step 1 of 1" in run(python, "examples/finetune.py", *options, cwd=sources)
    programs = {path.stem for path in sources.glob("examples/*.py") if "__main__" in path.read_text("utf-8")}
    assert programs == {"classify", "generate", "spectrogram", "flow", "train", "chat", "finetune"}
    shutil.rmtree(sources / ".venv-demo")


@pytest.mark.parametrize("part", PARTS)
def test_a_part_works_with_only_the_layers_below_it(part, sources, new_python, lend_torch, tmp_path):
    python, layers, extras = new_python(PARTS[part]), [*BELOW[part], part], {"kernels": "[cpu]", "torch": "[torch]"}
    if part == "torch":
        lend_torch(python)
    install(python, *(f"{build(sources / 'packages' / x, tmp_path / x)}{extras.get(x, '')}" for x in layers))
    assert work(python, *layers, *["--check"] * (part == "kernels")).is_relative_to(tmp_path / "venv")


def test_the_lowest_versions_that_the_metadata_allows_work(sources, new_python, lend_torch, tmp_path):
    """But for PyCUDA, which must be built. The simulated driver has its lowest."""
    version, extras = PROJECT["requires-python"].removeprefix(">="), PROJECT["optional-dependencies"]
    wanted = [*PROJECT["dependencies"], *(x for name in ("cpu", "cuda", "examples", "torch") for x in extras[name])]
    lowest = {
        each.name: f"{each.name}=={bound.version}"
        for each in map(Requirement, wanted)
        for bound in each.specifier
        if bound.operator == ">=" and (not each.marker or each.marker.evaluate({"python_version": version}))
    }
    assert lowest.pop("pycuda") == f"pycuda=={PYCUDA}"
    python, torch = new_python(version), lowest.pop("torch")
    install(python, build(sources, tmp_path / "wheel"), *lowest.values())
    # It borrows its gigabytes of NVIDIA's libraries from the newer release, if it can.
    install(python, torch, *["--no-deps"] * (version == OWN))
    if version == OWN:
        lend_torch(python)
    work(python, *BELOW, "--check", "--compile", "--nvrtc")
    assert "Egyptian cat" in run(python, "examples/classify.py", cwd=sources)
    assert "Accuracy on 360 held-out digits" in run(python, "examples/train.py", "--epochs", 1, cwd=sources)
    try_examples(python, sources, tmp_path)


@pytest.mark.parametrize(("route", "version"), ROUTES)
def test_the_bundle_works(route, version, sdist, sources, new_python, lend_torch, tmp_path):
    python, extras = new_python(version), "[cpu,torch]" if version == OWN else "[cpu]"
    if version == OWN:
        lend_torch(python)
    if route == "git":
        author = "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"
        for command in (["init"], ["add", "."], [*author, "commit", "--message", "Sources"]):
            run("git", *command, cwd=sources)
    requirements = {
        # Only the later Pythons get the newest NumPy and SciPy.
        "wheel": lambda: [f"{build(sources, tmp_path / 'wheel')}{extras}", *["scipy"] * (version == "3.13")],
        "sdist": lambda: [f"{sdist}{extras}"],
        # An older pip wants a host in every URL.
        "git": lambda: [f"ruda{extras} @ git+file://localhost{sources}"],
        "editable": lambda: ["--editable", f"{sources}{extras}"],
    }[route]()
    install(python, *requirements)
    home = work(python, *BELOW, *["--check", "--compile"] * (version == OWN), *["--scipy"] * ("scipy" in requirements))
    assert home.is_relative_to(sources if route == "editable" else tmp_path / "venv")
