"""Builds the kernels at each vector width that this CPU runs, and calls them through runner.c.

KERNEL_TEST_CC replaces those builds with one by the given command, and KERNEL_TEST_EMULATOR is what runs it.
"""

import array
import os
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from accelshim.compiler.targets.native import cpu
from accelshim.compiler.targets.native.declarations import CONSTANTS, SIZES, SOURCES
from accelshim.compiler.targets.native.library.templates import Instance
from accelshim.compiler.targets.native.library.toolchain import FLAGS, local_command
from tests.kernels.calls import is_address

# In the order of runner.c.
KERNELS = (
    "matmul",
    "conv",
    "attention",
    "group_stats",
    "unpack",
    "paged_attention",
    "quantize_panels",
    "quantize_blocks",
)
# The best instruction set of each width.
_WIDTH_OF = {"baseline": "portable", "avx512bf16": "avx512"}
WIDTHS = {_WIDTH_OF.get(each.name, each.name): each.flags for each in cpu.instruction_sets()}
if "KERNEL_TEST_CC" in os.environ:
    WIDTHS = {"given": []}


def build(folder, flags):
    compiler = shlex.split(os.environ.get("KERNEL_TEST_CC", "")) or [*local_command(), *FLAGS, *flags]
    sources = [path for path in SOURCES.rglob("*.c") if path.parent.name != "loops"]
    sources.append(Path(__file__).with_name("runner.c"))

    def run(*arguments):
        subprocess.run([*compiler, "-I", SOURCES, *arguments], cwd=folder, check=True)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda source: run("-c", source, "-o", f"{source.stem}.o"), sources))
    run(*folder.glob("*.o"), "-o", "runner.exe", "-rdynamic", "-pthread", "-lm")  # Wine needs the suffix
    return Runner([*shlex.split(os.environ.get("KERNEL_TEST_EMULATOR", "")), folder / "runner.exe"], folder, run)


class Runner:
    def __init__(self, command, folder, compiler):
        self.command, self.folder, self.compiler, self.process, self.libraries = command, folder, compiler, None, {}

    def library(self, instance):
        """Builds a template's function, and returns its number."""
        if instance not in self.libraries:
            number = self.libraries[instance] = len(self.libraries)
            (self.folder / f"{number}.c").write_text(instance.source)
            self.compiler("-DAS_NAME=function", "-fPIC", "-shared", f"{number}.c", "-o", f"{number}.so")
        return self.libraries[instance]

    def __call__(self, call, threads, status="AS_OK"):
        """Runs the call on its tensors."""
        if self.process is None:
            self.process = subprocess.Popen(
                self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=self.folder
            )
        words, relocations, buffers = call.args.words + [0] * (SIZES[call.args.name] - len(call.args.words)), [], {}
        functions = [index for index, word in enumerate(words) if type(word) is Instance]
        for index, word in enumerate(words):
            if type(word) is Instance:
                words[index] = self.library(word)
            elif is_address(word):
                storage = word.untyped_storage()
                buffers.setdefault(storage.data_ptr(), torch.empty(0, dtype=torch.uint8).set_(storage).numpy())
                relocations += [index, list(buffers).index(storage.data_ptr())]
                words[index] = word.storage_offset() * word.element_size()
        header = [KERNELS.index(call.kernel), threads, len(words), len(relocations) // 2, len(functions), len(buffers)]
        request = array.array("q", [*header, *words, *relocations, *functions, *map(len, buffers.values())])
        self.process.stdin.writelines([request, *buffers.values()])
        self.process.stdin.flush()
        reply = array.array("q", self.process.stdout.read(8))
        if not reply:
            pytest.fail(f"{call.kernel} ended its process with status {self.close()}")
        for buffer in buffers.values():
            self.process.stdout.readinto(buffer)
        assert reply[0] == CONSTANTS[status]

    def close(self):
        process, self.process = self.process, None
        if process is None:
            return 0
        process.communicate()
        return process.returncode


@pytest.fixture(scope="session", params=WIDTHS)
def run(request, tmp_path_factory):
    runner = build(tmp_path_factory.mktemp(request.param), WIDTHS[request.param])
    yield runner
    assert runner.close() == 0
