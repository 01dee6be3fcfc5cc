#!/usr/bin/env bash
# Runs the kernels' tests as built for another system. It shows that they are right there, and nothing about speed.
#   emulate.sh arm       64-bit Arm Linux under qemu; needs Debian's qemu-user and libc6-arm64-cross. It is these two:
#   emulate.sh neon      the build for every Arm CPU, on one that has neither bf16 nor i8mm
#   emulate.sh neonbf16  the build for those that have both
#   emulate.sh windows   x86-64 Windows with AVX2 under Wine; needs Debian's wine and wine64
set -euo pipefail
cd "$(dirname "$0")/../.."

python=${PYTHON:-python} qemu="qemu-aarch64 -L /usr/aarch64-linux-gnu"
case "${1:-}" in
arm) bash tests/kernels/emulate.sh neon "${@:2}" && exec bash tests/kernels/emulate.sh neonbf16 "${@:2}" || exit ;;
neon) target="aarch64-linux-gnu" emulator="$qemu -cpu neoverse-n1" ;;
neonbf16) target="aarch64-linux-gnu -DAS_BFDOT" emulator="$qemu -cpu max" ;;
windows) target="x86_64-windows-gnu -mavx2 -mfma -mf16c -mbmi -mbmi2" emulator="env WINEDEBUG=-all wine" ;;
*) echo "usage: $0 arm|neon|neonbf16|windows [pytest's arguments]" >&2 && exit 2 ;;
esac
export KERNEL_TEST_CC="$python -m ziglang cc -target $target -O2 -ffp-contract=fast -fno-math-errno -fwrapv"
export KERNEL_TEST_EMULATOR=$emulator
exec "$python" -m pytest -q tests/kernels "${@:2}"
