"""Show for each patch that its test fails on stock, passes with accelshim, and passes on a copy with that patch alone.

The installed libraries are never changed. `python patches/check.py [NAME...]` exits with 1 if any of that is untrue.
"""

import importlib.metadata
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent


def run_cases(ways, names, first_on_path=None):
    environment = dict(os.environ)
    if first_on_path:
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(first_on_path), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, str(HERE / "cases.py"), ways, *names]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"The tests of {', '.join(names)} ({ways}) stopped with an error:\n{result.stderr[-4000:]}")
    return json.loads(result.stdout.splitlines()[-1])


def patched_copy(patch, folder):
    """The library as links to the installed files, with real copies of the files that `patch` changes."""
    library = patch.parent.name.rpartition("-")[0]
    installed = Path(importlib.util.find_spec(library).origin).parent
    shutil.copytree(installed, folder / library, copy_function=os.symlink)
    for name in re.findall(r"^--- a/src/(.+)$", patch.read_text(), re.MULTILINE):
        (folder / name).unlink()
        shutil.copyfile(installed.parent / name, folder / name)
    command = ["patch", "--strip=2", "--fuzz=0", "--forward", "--batch", "--input", str(patch)]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{patch.name} does not apply to the installed {library}:\n{result.stdout}{result.stderr}")


def main(names):
    patches = {path.stem: path for path in sorted(HERE.glob("*/*.patch"))}
    if unknown := set(names) - set(patches):
        sys.exit(f"Unknown patch {', '.join(sorted(unknown))}. Valid choices: {', '.join(patches)}.")
    if shutil.which("patch") is None:
        sys.exit("This check needs the `patch` program.")
    names = names or list(patches)
    for release in sorted({patches[name].parent.name for name in names}):
        library, _, pinned = release.rpartition("-")
        if (found := importlib.metadata.version(library)) != pinned:
            print(f"The patches are written against {library} {pinned}; checking them on {found}.")

    outcomes, wrong = run_cases("stock,accelshim", names), 0
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            patched_copy(patches[name], Path(folder))
            outcomes |= run_cases("patched", [name], folder)
        print(f"{patches[name].parent.name}/{name}")
        for way in ("stock", "accelshim", "patched"):
            gap = outcomes[way][name]
            as_expected = (gap is not None) == (way == "stock")
            wrong += not as_expected
            print(f"  {'ok   ' if as_expected else 'WRONG'} {way:<9} {'passes' if gap is None else f'fails: {gap}'}")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
