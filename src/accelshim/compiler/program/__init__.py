"""The program: what a region is lowered to, what targets build, and what caches and packages store."""

from accelshim.compiler.program.ir import Input, Op, Origin, Output, Program, Size, Sym, Value

__all__ = ["Input", "Op", "Origin", "Output", "Program", "Size", "Sym", "Value"]
