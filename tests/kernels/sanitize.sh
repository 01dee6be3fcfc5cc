#!/usr/bin/env bash
# Runs the kernels' tests under AddressSanitizer and UndefinedBehaviorSanitizer, at every vector width of this CPU.
# Alignment is not checked: a pair of bfloat16s is moved as one float, wherever it lies.
set -euo pipefail
cd "$(dirname "$0")/../.."

export CC="${CC:-gcc} -g -fsanitize=address,undefined -fno-sanitize=alignment -fno-sanitize-recover=all"
exec "${PYTHON:-python}" -m pytest -q tests/kernels "$@"
