#!/usr/bin/env bash
# Runs the kernels' tests as built for another system. It shows that they are right there, and nothing about speed.
#   emulate.sh arm       64-bit Arm Linux under qemu; needs Debian's qemu-user and libc6-arm64-cross
#   emulate.sh windows   x86-64 Windows with AVX2 under Wine; needs Debian's wine and wine64
set -euo pipefail
cd "$(dirname "$0")/../.."

python=${PYTHON:-python}
case "${1:-}" in
arm) target="aarch64-linux-gnu" emulator="qemu-aarch64 -L /usr/aarch64-linux-gnu" ;;
windows) target="x86_64-windows-gnu -mavx2 -mfma -mf16c -mbmi -mbmi2" emulator="env WINEDEBUG=-all wine" ;;
*) echo "usage: $0 arm|windows [pytest's arguments]" >&2 && exit 2 ;;
esac
export KERNEL_TEST_CC="$python -m ziglang cc -target $target -O2 -ffp-contract=fast -fno-math-errno -fwrapv"
export KERNEL_TEST_EMULATOR=$emulator
exec "$python" -m pytest -q tests/kernels "${@:2}"
