"""The libraries of kernels: which there are, how a checkout builds them, and how a wheel finds them."""

import ctypes
import itertools
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from accelshim.base import sources
from accelshim.base.errors import CompileError
from accelshim.compiler.program.formats import FORMATS
from accelshim.compiler.targets.native import NativeTarget, cpu, describe
from accelshim.compiler.targets.native.building.binary import Binary
from accelshim.compiler.targets.native.library import checkout, systems, toolchain
from accelshim.compiler.targets.native.library.contents import KERNELS, contents
from accelshim.compiler.targets.native.library.microkernels import MICROKERNELS
from accelshim.compiler.targets.native.library.templates import Unpacking, instances, signed_quantizer
from accelshim.compiler.targets.native.ops.matmul import integer_loops, prefers_pairs
from accelshim.compiler.targets.native.ops.packed import FLOAT8, INT8_DOT_ROWS
from accelshim.compiler.targets.native.running import libraries
from tests.native.harness import assert_close, context, sample, trace

ANSWER = {"answer.c": "int answer(void) { return ANSWER; }"}
SETS = {each.name: each for system in systems.SYSTEMS.values() for each in system.instruction_sets}
on_x86 = pytest.mark.skipif(systems.AVX2 not in cpu.instruction_sets(), reason="it needs a set that can be lowered")


@pytest.mark.parametrize("instructions", SETS.values(), ids=SETS)
def test_each_instance_that_a_plan_can_ask_for_is_built(instructions):
    names = [*FORMATS, *(str(dtype).removeprefix("torch.") for dtype in (torch.int8, *FLOAT8))]
    asked = set()
    for name, in_half, rows in itertools.product(names, (False, True), range(INT8_DOT_ROWS + 1)):
        unpacking = Unpacking(name, in_half)
        asked |= {unpacking.unpacker(), unpacking.float_dot(rows)}
        for depth, dot in itertools.product((32, 96, 128, 4096), instructions.dots * unpacking.has_codes):
            asked.add(unpacking.integer_dot(rows, depth, dot))
    for dot, exact in itertools.product(instructions.dots, (False, True)):
        asked |= {integer_loops(dot, exact).fields[name] for name in ("quantize", "multiply")} | {
            signed_quantizer(exact)
        }
    assert sorted(asked) == instances(instructions.dots)
    built = contents(instructions)
    assert all(built[library][f"{name}.c"].endswith(source) for library, name, source in asked)


@pytest.mark.parametrize(
    ("level", "has", "name", "dot"),
    [
        ("AVX512", "avx512_vnni avx512_bf16", "avx512bf16", "avx512vnni"),
        ("AVX512", "avx512_vnni", "avx512", "avx512vnni"),
        ("AVX512", "", "avx512", "avx2"),
        ("AVX2", "avx512_vnni avx512_bf16 avx_vnni", "avx2", "avxvnni"),
        ("DEFAULT", "avx512_vnni avx_vnni", "baseline", None),
    ],
)
def test_the_choice_on_a_simulated_cpu(level, has, name, dot, monkeypatch):
    present = dict.fromkeys([*systems.AVX512.extensions, *has.split()], True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: present)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: level)
    monkeypatch.setattr(cpu, "this_system", lambda: systems.SYSTEMS["linux", "x86_64"])
    monkeypatch.setattr(cpu, "instruction_sets", cpu.instruction_sets.__wrapped__)
    assert (cpu.instruction_set().name, cpu.integer_dot.__wrapped__()) == (name, dot)


@pytest.mark.parametrize(
    ("system", "has", "name", "dot"),
    [
        (("linux", "aarch64"), "dot i8mm bf16", "neonbf16", "i8mm"),
        (("linux", "aarch64"), "dot bf16", "neonbf16", "dotprod"),
        (("linux", "aarch64"), "dot", "neon", "dotprod"),
        (("linux", "aarch64"), "", "neon", None),
        (("darwin", "arm64"), "dot i8mm bf16", "neon", "dotprod"),
    ],
)
def test_the_choice_on_a_simulated_arm_cpu(system, has, name, dot, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(has.split(), True))
    monkeypatch.setattr(cpu, "this_system", lambda: systems.SYSTEMS[system])
    monkeypatch.setattr(cpu, "instruction_sets", cpu.instruction_sets.__wrapped__)
    assert (cpu.instruction_set().name, cpu.integer_dot.__wrapped__()) == (name, dot)
    assert prefers_pairs(torch.bfloat16, 100) == (name == "neonbf16")


def test_each_microkernel_is_in_a_build():
    assert all(each.built_for and set(each.built_for) <= SETS.keys() for each in MICROKERNELS)


@on_x86
def test_torchs_switch_lowers_the_instruction_set(monkeypatch):
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    script = "from accelshim.compiler.targets.native import NativeTarget; print(*NativeTarget().machine(None))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["baseline"]
    assert {"baseline", "avx2"} <= NativeTarget().machine(context())


def test_a_binary_runs_only_on_the_kernels_that_it_was_planned_for(monkeypatch):
    target, x, ours = NativeTarget(), sample(3, 3), cpu.instruction_set()
    binary = target.build(program := trace(lambda b, x: b.unary("sin", b.matmul(x, x)), x), context())
    monkeypatch.setattr(cpu, "instruction_sets", lambda: (ours, systems.InstructionSet("avx1024", {"x": "unknown"})))
    assert_close(target.load(binary, program, context()).run([x])[0], (x @ x).sin())
    (other := Binary.from_bytes(binary)).header["instruction_set"] = "avx2048"
    with pytest.raises(CompileError, match="avx2048 kernels, which do not run here"):
        target.load(other.to_bytes(), program, context())


def test_a_wheel_opens_its_own_libraries_and_looks_for_no_compiler(tmp_path, monkeypatch):
    shipped = shutil.copy(libraries.find(KERNELS, cpu.instruction_set()), tmp_path)
    monkeypatch.setattr(sources, "is_checkout", lambda: False)
    monkeypatch.setattr(libraries, "SHIPPED", tmp_path)
    monkeypatch.setenv("CC", "/no/such/cc")
    assert NativeTarget().unavailable(context()) is None and describe()["library"] == shipped
    monkeypatch.setattr(libraries, "SHIPPED", tmp_path / "lost")
    assert "Install accelshim again" in NativeTarget().unavailable(context())


@pytest.fixture
def copy(tmp_path, monkeypatch):
    """The package's folder in a checkout whose C files may be edited, and whose every library is ANSWER."""
    package = shutil.copytree(sources.PACKAGE, tmp_path / "accelshim", ignore=shutil.ignore_patterns("*.py*"))
    compiler = checkout.local_toolchain()
    monkeypatch.setattr(sources, "PACKAGE", package)
    monkeypatch.setattr(sources, "c_digest", sources.c_digest.__wrapped__)
    monkeypatch.setattr(checkout, "_key", checkout._key.__wrapped__)
    monkeypatch.setattr(checkout, "FOLDER", tmp_path / "built")
    monkeypatch.setattr(checkout, "local_toolchain", lambda: compiler)
    monkeypatch.setattr(checkout, "contents", lambda _: {KERNELS: {"a.c": "#define ANSWER 7\n" + ANSWER["answer.c"]}})
    return package


def test_an_edit_to_any_c_file_asks_for_a_new_build(copy):
    files, paths = list(copy.rglob("*.[ch]")), set()
    for file in files:
        file.write_text(file.read_text() + "\n")
        paths.add(checkout.path(KERNELS, systems.BASELINE))
    assert len(paths) == len(files) > 30


def test_a_library_that_several_need_at_once_is_built_once(copy, monkeypatch):
    build, builds = checkout.build, []
    monkeypatch.setattr(checkout, "build", lambda *args: builds.append(build(*args)))
    with ThreadPoolExecutor(3) as pool:
        (path,) = set(pool.map(libraries.find, [KERNELS] * 4, [systems.BASELINE] * 4))
    assert (libraries.load(path).answer(), len(builds)) == (7, 1)


def test_an_edit_while_a_process_runs_is_not_built_under_the_old_name(copy, monkeypatch):
    at_start = sources.c_digest()
    monkeypatch.setattr(sources, "c_digest", lambda: at_start)
    next(copy.rglob("vec.h")).write_text("")
    with pytest.raises(CompileError, match="changed since this process started"):
        libraries.find(KERNELS, systems.BASELINE)


def test_cc_may_have_arguments_and_a_path_with_spaces(tmp_path, monkeypatch):
    wrapper = tmp_path / "my cömpiler"
    wrapper.write_text(f'#!/bin/sh\nexec {shlex.join(toolchain.local_command())} -DANSWER=1 "$@"\n')
    wrapper.chmod(0o755)
    paths = {checkout.path(KERNELS, systems.BASELINE)}
    for command, answer in [(str(wrapper), 1), (f"'{wrapper}' -UANSWER -DANSWER=2", 2)]:
        monkeypatch.setenv("CC", command)
        checkout.local_toolchain().build(ANSWER, [], library := tmp_path / f"{answer}.so")
        assert ctypes.CDLL(str(library)).answer() == answer
        paths.add(checkout.path(KERNELS, systems.BASELINE))
    assert len(paths) == 3


@pytest.mark.parametrize(
    ("command", "reason"),
    [("/no/such/cc", "names no program"), ("cc 'unclosed", "cannot be read"), ("false", "false failed")],
)
def test_a_compiler_that_does_not_work_is_explained(command, reason, monkeypatch):
    monkeypatch.setenv("CC", command)
    assert reason in NativeTarget().unavailable(context())
    assert reason in describe()["problem"]


def test_a_checkout_with_no_compiler_says_how_to_get_one(tmp_path, monkeypatch):
    monkeypatch.setattr(checkout, "FOLDER", tmp_path)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "ziglang", None)
    assert "pip install ziglang" in NativeTarget().unavailable(context())


def test_no_shell_reads_cc(tmp_path, monkeypatch):
    monkeypatch.setattr(checkout, "FOLDER", tmp_path / "built")
    monkeypatch.setenv("CC", f"{shutil.which('true')} $(touch {tmp_path}/a) ; touch {tmp_path}/b")
    assert NativeTarget().unavailable(context())
    assert [path.name for path in tmp_path.iterdir()] == ["built"]


def test_a_failed_build_gives_the_compilers_words_and_leaves_nothing(tmp_path):
    with pytest.raises(CompileError, match="ANSWER"):
        checkout.local_toolchain().build(ANSWER, [], tmp_path / "answer.so")
    assert not list(tmp_path.iterdir())
