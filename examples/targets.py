"""One module on three targets through torch.compile, and its StableHLO saved for another compiler.

Needs the extra: pip install 'accelshim[xla]'
"""

from pathlib import Path

import torch

model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.LayerNorm(16))
x = torch.randn(3, 8)

with torch.no_grad():
    for target in ("native", "torch", "stablehlo"):
        options = {"target": target, "strict": True, "dump_dir": f"out/targets/{target}"}
        compiled = torch.compile(model, backend="accelshim", fullgraph=True, options=options)
        print(f"{target}: differs from eager by {(compiled(x) - model(x)).abs().max():.1e}")

print(next(Path("out/targets/stablehlo").rglob("*program.txt")).read_text())
print("StableHLO is in", next(Path("out/targets/stablehlo").rglob("*.mlir")))
