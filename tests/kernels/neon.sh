#!/usr/bin/env bash
# Runs the kernels' tests on emulated 64-bit Arm. It shows that they are right there, and nothing about their speed.
# Needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user.
set -euo pipefail
cd "$(dirname "$0")/../.."

export KERNEL_TEST_CC="aarch64-linux-gnu-gcc -O2 -ffp-contract=fast -fno-math-errno -fwrapv -fopenmp"
export KERNEL_TEST_EMULATOR="qemu-aarch64 -L /usr/aarch64-linux-gnu"
exec "${PYTHON:-python}" -m pytest -q tests/kernels "$@"
