"""Build the environment of environment.yml in .venv/, with no conda on the machine.

It needs only Python: it fetches the conda project's installer, py-rattler, into a throw-away
virtual environment, and runs itself again there.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PREFIX = ROOT / ".venv"

NO_BUILD = """\
conda-forge has no Detectron2 build that fits this machine. Install PyTorch and torchvision, then:

    python -m pip install --no-build-isolation git+https://github.com/facebookresearch/detectron2.git
    python -m pip install -e ".[dev]"
    make demo PYTHON=python

The solver said: {}"""


async def install_conda_packages() -> None:
    import rattler
    import yaml
    from rattler.exceptions import SolverError

    environment = yaml.safe_load((ROOT / "environment.yml").read_text())
    machine = rattler.VirtualPackage.detect()
    has_driver = any(x.into_generic().name.normalized == "__cuda" for x in machine)
    build = "cuda" if has_driver else "cpu"
    print(f"Installing Detectron2's {build} build from conda-forge into {PREFIX}", flush=True)
    specs = [*environment["dependencies"], f"detectron2 * {build}*"]
    try:
        packages = await rattler.solve(environment["channels"], specs, virtual_packages=machine)
    except SolverError as error:
        sys.exit(NO_BUILD.format(error))
    await rattler.install(packages, PREFIX, show_progress=sys.stderr.isatty())


def run(*command: object) -> None:
    if status := subprocess.call([str(part) for part in command]):
        sys.exit(status)


def main() -> None:
    if sys.argv[1:] == ["--with-rattler"]:
        asyncio.run(install_conda_packages())
        os._exit(0)  # rattler's threads can crash Python's shutdown, with the work all done
    if (PREFIX / "pyvenv.cfg").exists():
        sys.exit(
            f"{PREFIX} is a virtual environment of yours. To use it: make PYTHON=.venv/bin/python"
        )
    with tempfile.TemporaryDirectory() as scratch:
        venv.create(scratch, with_pip=True, symlinks=True)
        python = Path(scratch, "bin", "python")
        run(python, "-m", "pip", "install", "--quiet", "py-rattler>=0.30,<1", "pyyaml")
        run(python, __file__, "--with-rattler")
    run(PREFIX / "bin" / "python", "-m", "pip", "install", "--quiet", "-e", f"{ROOT}[dev]")


if __name__ == "__main__":
    main()
