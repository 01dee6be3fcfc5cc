"""Translates Dynamo's guards (`dynamo_guard` here) into our `Guard`s. `coverage.py` adds those that it omits."""

from __future__ import annotations

import ast
import contextlib
import enum
import functools
import inspect
import re
import sys
import types
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import torch

from accelshim._torch_private import capture as private
from accelshim._torch_private import modules as private_modules
from accelshim.base.errors import CompileError
from accelshim.compiler.capture.guards import WHOLE_TENSOR, Guard, GuardSet, evaluation_scope, without_module_init
from accelshim.store.fingerprint import OpaqueError, describe

# Modules on whose tables Dynamo's guards are dropped. `untraced.py` guards the functions and constants there.
_FIXED = (
    *("torch._dynamo", "torch.utils._pytree", "torch.utils._cxx_pytree", "inspect", "typing", "enum"),
    *(f"accelshim.{folder}" for folder in ("base", "compiler", "dispatch", "store", "_torch_private")),
    "transformers.utils.output_capturing",  # its table grows with each model class that is loaded
)
# Kinds of Dynamo guard that `dispatch/torch_state.py` covers.
_THREAD_STATE = {
    *("SHAPE_ENV", "GRAD_MODE", "DEFAULT_DEVICE", "GLOBAL_STATE", "TORCH_FUNCTION_STATE", "DETERMINISTIC_ALGORITHMS"),
    *("AUTOGRAD_SAVED_TENSORS_HOOKS", "FSDP_TRAINING_STATE", "FUNCTORCH_STACK_MATCH", "DUAL_LEVEL"),
    *("NO_TANGENT_MATCH", "FX_ANNOTATION"),  # the last only labels a graph's nodes
}
_EXPRESSIONS = {
    "HASATTR": "hasattr({0}, {attr})",
    **dict.fromkeys(("DICT_CONTAINS", "DICT_NOT_CONTAINS", "SET_CONTAINS", "SET_NOT_CONTAINS"), "{key} in {0}"),
    "NOT_NONE_MATCH": "{0} is None",
    "WEAKREF_ALIVE": "{0} is None",
    "EMPTY_NN_MODULE_HOOKS_DICT": "len({0})",
    "TUPLE_ITERATOR_LEN": "___tuple_iterator_len({0})",
}
_BY_VALUE = {"CONSTANT_MATCH", "EQUALS_MATCH", "BOOL_MATCH", "NONE_MATCH", "CONSTANT_SUBCLASS_MATCH"}
_BY_IDENTITY = {"ID_MATCH", "FUNCTION_MATCH", "CLASS_MATCH", "MODULE_MATCH", "CLOSURE_MATCH", "BUILTIN_MATCH"}
_BY_KEYS = {"DICT_KEYS_MATCH", "MAPPING_KEYS_CHECK", "ORDERED_DICT_KEYS_MATCH", "ORDERED_DICT_ORDER_MATCH"}
_OPAQUE = {"FAKE_SCRIPT_TYPE_MATCH", "OPAQUE_OBJ_GUARD_FN_MATCH"}


class GuardCollector:
    """Collects the guards of one capture. `namespace` holds the globals of the function that was traced."""

    def __init__(self, capture: Any, namespace: dict[str, Any], module: Any, args: Any, kwargs: Any) -> None:
        self.output = capture.output_graph
        self.traced = set(capture.traced_code)
        self.reads_strides = any("stride" in code.co_names for code in self.traced)
        self.namespace = namespace
        imported = capture.import_sources.items()
        self.imports = {alias: name for alias, name in imported if sys.modules.get(name) is namespace[alias]}
        self.held: list[Any] = []
        self.scope = evaluation_scope(self.held, module, args, kwargs)
        self.names: dict[str, str] = {}  # expression to path
        self.found: dict[str, Guard] = {}
        self.classes: dict[type, str] = {}
        self.argument_tensors: dict[int, str] = {}
        self.identified: list[str] = []
        self.sources: dict[Any, str] = {}  # to paths
        self.guarded = {dynamo_guard.name for dynamo_guard in self.output.guards}
        tracked = self.output.shape_env.tracked_fakes or ()
        self.variables = {entry.source.name for entry in tracked if _is_symbolic(entry.fake)}
        self.variable_names = {name for source in self.variables for name in re.findall(r"\w+", source)[-1:]}

    def translate(self) -> None:
        """Call it after lowering, which may add to the shape guards."""
        for dynamo_guard in sorted(self.output.guards, key=lambda each: (each.name, each.create_fn_name())):
            if dynamo_guard.create_fn_name() not in _THREAD_STATE and not self.is_fixed(dynamo_guard.name):
                self._translate(*private.guard_parts(dynamo_guard))
        for source in sorted(self.output.guard_on_key_order, key=lambda source: source.name):
            if not self.is_fixed(source.name):
                self._translate("DICT_KEYS_MATCH", source, {})
        if len(self.argument_tensors) > 1:
            self.add(f"distinct({', '.join(self.argument_tensors.values())})")
        self._shapes()

    def finish(self, inputs: Iterable[Any], unvouched: str | None) -> GuardSet:
        """`inputs` are the sources of the graph's arguments."""
        paths = map(self.path, inputs)
        fetched = [f"scalar({path})" if isinstance(self.evaluate(path), float) else path for path in paths]
        names = {name: expr for expr, name in self.names.items()}
        return GuardSet(names, without_module_init(self.found.values()), fetched, self.held, unvouched)

    def path(self, source: Any) -> str:
        """The name under which guards can refer to one of Dynamo's sources."""
        if source not in self.sources:
            self.sources[source] = self._path(source)
        return self.sources[source]

    def _path(self, source: Any) -> str:
        if isinstance(source, private.ReadSource):
            return self.name(source.template.format(*map(self.path, source.inputs)))
        if not isinstance(source, private.ChainedSource):
            return self.name(self._rebase(source.name))
        template = private.source_template(source).replace("dict({0}.__dict__)", "{0}.__dict__")
        base, attribute = self.path(source.base), template.removeprefix("{0}.")
        if attribute in private_modules.TABLES and isinstance(self.evaluate(base), torch.nn.Module):
            return self.name(f"{self.name(f'{base}.__dict__')}[{attribute!r}]")  # a module's getattr is slow
        if attribute == "__func__" and inspect.isfunction(self.evaluate(base)):  # Dynamo's slip, on a descriptor
            return base
        self._not_overridden(source)
        if template.startswith(("{0}[", "dict.__getitem__(")) and not getattr(source, "index_is_slice", False):
            index = source.index
            key = self.path(index) if isinstance(index, private.ChainedSource) else self.constant(index)
            return self.name(f"{base}[{key}]" if template.startswith("{0}") else f"dict.__getitem__({base}, {key})")
        return self.name(self._rebase(template.format(base)))

    def constant(self, value: Any) -> str:
        """An expression for a key. The `repr` of a class or an enum is none."""
        if isinstance(value, enum.Enum) and type(value).__members__.get(value.name) is value:
            return self.name(f"{self.constant(type(value))}.__dict__['_member_map_'][{value.name!r}]")
        if isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value:
            return f"modules[{value.__name__!r}]"
        if type(value) is tuple:
            return f"({''.join(f'{self.constant(part)}, ' for part in value)})"
        if isinstance(value, torch.dtype | torch.device):
            return repr(value)
        with contextlib.suppress(ValueError, SyntaxError):
            if type(literal := ast.literal_eval(repr(value))) is type(value) and literal == value:
                return repr(value)
        with contextlib.suppress(AttributeError, CompileError):
            if self.evaluate(expr := f"modules[{value.__module__!r}].{value.__qualname__}") is value:
                return self.name(expr)
        return self.keep(value)

    def keep(self, value: Any) -> str:
        """An expression for an object that has no path. Guards that use one last only as long as the process."""
        if not any(value is other for other in self.held):
            self.held.append(value)
        return f"held[{next(i for i, other in enumerate(self.held) if other is value)}]"

    def add(self, expr: str, varies: str = "", source: str = "") -> None:
        if expr not in self.found:
            self.found[expr] = Guard(
                expr, describe(self.evaluate(expr)), *((varies, source) if varies and source else ())
            )

    def _not_overridden(self, source: Any) -> None:
        """An attribute that was found on a base class must not have appeared on a nearer one."""
        if found := re.search(r"\.__mro__\[(\d+)\]\)?\.__dict__\)?\[('\w+')\]$", source.name):
            for depth in range(int(found[1])):
                self.add(f"{found[2]} in {self.path(source.base.base.base)}[{depth}].__dict__")

    def _translate(self, kind: str, source: Any, details: dict[str, Any]) -> None:
        if kind == "EMPTY_NN_MODULE_HOOKS_DICT" and source.name.endswith(private_modules.IDLE_HOOK_TABLES):
            return
        path = self.path(source)
        if (kind in _BY_KEYS or "key" in details) and private_modules.HOOK_TABLE.search(source.name):
            self.add(f"hook_kinds({self.path(source.base)})")
        elif kind == "NOT_PRESENT_IN_GENERIC_DICT":
            self.add(f"{details['attr']!r} in {self.name(f'{path}.__dict__')}")
        elif kind in _EXPRESSIONS:
            constants = {name: self.constant(details[name]) for name in details.keys() & {"key", "attr"}}
            self.add(_EXPRESSIONS[kind].format(path, **constants))
        elif kind in _BY_VALUE:
            self.add_value(path, source.name)
        elif kind == "ID_MATCH" and isinstance(self.evaluate(path), torch.nn.Module):
            self._module_identity(path)
        elif kind == "CLOSURE_MATCH" and source.name.endswith(".forward") and _is_wrapper(self.evaluate(path)):
            self.add_type(path)  # hooks may make an equal one at each step. Calling it sets guards on its parts
        elif kind in _BY_IDENTITY or kind == "NN_MODULE":
            self.add_identity(path, source.name)
        elif kind in _BY_KEYS:
            self.add_keys(path)
        elif kind in ("TYPE_MATCH", "SEQUENCE_LENGTH"):
            if not source.name.endswith(("._modules", "._parameters", "._buffers")):
                self.add_type(path)
            if kind == "SEQUENCE_LENGTH":
                self.add(f"len({path})")
        elif kind == "TENSOR_MATCH":
            self._tensor(path, source)
        elif kind in _OPAQUE and _names_processes(self.evaluate(path)):
            self.hold(path)
        elif kind == "DUPLICATE_INPUT":
            self.add(f"{path} is {self.path(details['source_b'])}")
        else:
            raise CompileError(f"it reads {source.name} in a way that cannot be checked later ({kind})")

    def add_value(self, path: str, source: str = "") -> None:
        value = self.evaluate(path)
        if value is None or isinstance(value, bool):
            self.add(f"{path} is {value}")
        elif isinstance(value, types.CodeType):
            if value is not torch.nn.Module.__init__.__code__:
                self.add(path)
        elif not has_fingerprint(value):
            self.hold(path)
        else:
            # The type is compared first, so a tensor is never compared with a number. It also tells 1 from 1.0.
            self.add(f"type({path})")
            varies = type(value).__name__ if type(value) in (int, float) else ""
            as_text = f"{'repr' if varies else 'describe'}({path})"
            self.add(path if _compares_exactly(value) else as_text, varies, source)

    def add_identity(self, path: str, source: str) -> None:
        value = self.evaluate(path)
        if getattr(value, "__func__", value) is torch.nn.Module.__init__:  # see `without_module_init`
            return
        if isinstance(value, types.FunctionType):
            self.add(f"{path}.__code__")
        elif isinstance(value, types.MethodType) and isinstance(value.__func__, types.FunctionType):
            self.add(f"{path}.__func__.__code__")
        elif isinstance(value, torch.Tensor):
            self._whole_tensor(path, source)  # its identity does not matter: every tensor is a graph input
        elif isinstance(value, type):
            self.add(path)
            self._methods(path, value)
        elif has_fingerprint(value) and not isinstance(value, list | dict | set | functools.partial):
            self.add(path)
        else:
            self.hold(path)

    def _module_identity(self, path: str) -> None:
        """Replace a guard on `id(module)` by its class and by which other guarded modules are the same object."""
        self.add_type(path)
        for other in self.identified:
            self.add(f"{path} is {other}")
        self.identified.append(path)

    def hold(self, path: str) -> None:
        value = self.evaluate(path)
        if isinstance(value, set | dict | list):  # it can change in place, so a copy is compared
            self.add(f"{path} == {self.keep(value.copy())}")
        else:
            self.add(f"{path} is {self.keep(value)}")

    def add_keys(self, path: str) -> None:
        keys = tuple(self.evaluate(path))
        if has_fingerprint(keys):
            self.add(f"tuple({path})")
        else:
            self.add(f"tuple({path}) == {self.keep(keys)}")

    def add_type(self, path: str) -> None:
        cls = type(self.evaluate(path))
        if cls.__module__ == "builtins":
            self.add(f"type({path})")
        elif cls in self.classes:
            if self.names.get(f"type({path})") != self.classes[cls]:
                self.add(f"type({path}) is {self.classes[cls]}")
        else:
            self.classes[cls] = self.name(f"type({path})")
            self.add(self.classes[cls])
            self._methods(self.classes[cls], cls)

    def _methods(self, path: str, cls: type) -> None:
        """Guard the code of each traced method of `cls`, looked up from every class that could override it."""
        if issubclass(cls, torch.nn.Module):
            for name in private_modules.CALL_PATH:
                if inspect.isfunction(getattr(cls, name)):
                    self.add(f"{path}.{name}.__code__")
        definitions: dict[str, list[int]] = {}
        for depth, base in enumerate(cls.__mro__):
            for name, member in vars(base).items():
                if name.isidentifier() and _code_of(member) in self.traced:
                    definitions.setdefault(name, []).append(depth)
        for name, depths in definitions.items():
            nearest = next(depth for depth, base in enumerate(cls.__mro__) if name in vars(base))
            for depth in range(1 if depths == [nearest] else depths[-1] + 1):  # more than one, where super() was used
                owner = f"{path}.__mro__[{depth}]" if depth else path
                member = inspect.getattr_static(cls.__mro__[depth], name, None)
                if _code_of(member) is not None:
                    self.add(f"{owner}.{name}{'.fget' * isinstance(member, property)}.__code__")

    def _tensor(self, path: str, source: Any) -> None:
        if source.name.startswith(("L['args']", "L['kwargs']")):
            self.argument_tensors.setdefault(id(self.evaluate(path)), path)
        traced = self.output.input_source_to_sizes_strides.get(source, {"size": (), "stride": ()})
        if any(isinstance(size, torch.SymInt) for size in (*traced["size"], *traced["stride"])):
            self.add(f"layout({path})")
            self.add(f"{path}.ndim")  # `_shapes` has the rest
        else:
            self._whole_tensor(path, source.name)

    def _whole_tensor(self, path: str, source: str) -> None:
        for form in WHOLE_TENSOR:
            self.add(form.format(path), "size" if form.endswith("shape") else "", source)

    def _shapes(self) -> None:
        """What the trace assumed of the sizes and numbers that it took as variables."""
        shape_env = self.output.shape_env
        tracked = [entry for entry in shape_env.tracked_fakes or () if _is_symbolic(entry.fake)]
        if not tracked:
            return
        conditions = shape_env.produce_guards(
            [entry.fake for entry in tracked],
            [entry.source for entry in tracked],
            input_contexts=[entry.symbolic_context for entry in tracked],
            source_ref=self.path,
            ignore_static=False,
        )
        unused = {name for expr, name in self.names.items() if self._is_unused(expr)}
        for condition in conditions:
            left, _, right = condition.partition(" == ")
            if not (left in unused and re.fullmatch(r"[\w*+ ()/-]+", right) and not re.search(" (or|and) ", right)):
                self.add(f"bool({self._rebase(condition)})")

    def _is_unused(self, expr: str) -> bool:
        """Whether it is an offset or a stride on which no program depends: it takes a tensor wherever it starts.

        The stride of a size of 1 reaches no element, but from 4 dimensions on it tells whether channels are last.
        """
        if (found := re.fullmatch(r"(\w+)\.stride\(\)\[(\d+)\]", expr)) and not self.reads_strides:
            shape = self.evaluate(found[1]).shape
            return len(shape) < 4 and shape[int(found[2])] == 1
        return expr.endswith(".storage_offset()")

    def is_fixed(self, name: str) -> bool:
        """Whether Dynamo's source `name` starts at a builtin, at our own wrapper or in one of the `_FIXED` modules."""
        root = re.search(r"\b([LG])\['(\w+)'\]", name)
        if root is None or root[1] == "L":
            return root is None and "___get_torch_function_mode_stack_at" in name
        if root[2] in self.imports:
            module = self.imports[root[2]]  # `dispatch/torch_state.py` checks torch's global hooks
            fixed = f"{module}.".startswith(tuple(f"{each}." for each in _FIXED))
            return fixed or (module == "torch.nn.modules.module" and "._global_" in name)
        return root[2].startswith("__builtins_dict__") or not root[2].startswith("__")

    def _rebase(self, expr: str) -> str:
        """`expr` with Dynamo's names for locals and globals replaced by ours."""

        def replace(match: re.Match[str]) -> str:
            scope, name = match.groups()
            if scope == "L":
                return name
            if name in self.imports:
                return f"modules[{self.imports[name]!r}]"
            if name.startswith("__builtins_dict__"):
                return "modules['builtins'].__dict__"
            value = self.namespace[name]
            if isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value:
                return f"modules[{value.__name__!r}]"
            return self.keep(value)

        return re.sub(r"\b([LG])\['(\w+)'\]", replace, expr)

    def name(self, expr: str) -> str:
        if expr.isidentifier():
            return expr
        if expr not in self.names:
            value = self.evaluate(expr)
            self.names[expr] = f"_p{len(self.names)}"
            self.scope[self.names[expr]] = value
        return self.names[expr]

    def evaluate(self, expr: str) -> Any:
        if expr in self.scope:
            return self.scope[expr]
        try:
            return eval(expr, self.scope)
        except Exception as error:
            raise CompileError(f"it reads {expr}, which cannot be checked later ({error!r})") from error


def has_fingerprint(value: Any) -> bool:
    try:
        describe(value)
    except OpaqueError:
        return False
    return True


def _is_wrapper(value: Any) -> bool:
    return isinstance(value, functools.partial) or inspect.isfunction(type(value).__call__)


def _names_processes(value: Any) -> bool:
    """A device mesh or a process group, as context parallelism reads. Both are immutable, so identity is enough."""
    distributed = torch.distributed
    return distributed.is_available() and isinstance(value, distributed.DeviceMesh | distributed.ProcessGroup)


def _compares_exactly(value: Any) -> bool:
    """Whether `==` with a remembered value will do: not for -0.0, NaN, or anything that can change in place."""
    if isinstance(value, tuple):
        return all(map(_compares_exactly, value))
    return not isinstance(value, list | set | dict) and not (isinstance(value, float) and not abs(value) > 0)


def _code_of(member: Any) -> types.CodeType | None:
    function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
    function = function.fget if isinstance(function, property) else function
    return function.__code__ if isinstance(function, types.FunctionType) else None


def _is_symbolic(fake: Any) -> bool:
    parts = (*fake.shape, *fake.stride(), fake.storage_offset()) if isinstance(fake, torch.Tensor) else (fake,)
    return any(isinstance(part, torch.SymInt | torch.SymFloat) for part in parts)
