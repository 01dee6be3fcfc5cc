"""What `edits.py` draws from: kinds of edit, ways to reach the edited object, and places to use it."""

from typing import NamedTuple

from tests.releases import older_than


class Kind(NamedTuple):
    """`source` defines things from the number `V`. `new` makes an object `o`, with which `use` transforms `x`.

    `change` gives it the number `W` in a running process.
    """

    source: str
    change: str
    use: str = "o.f(x)"
    new: str = "K()"
    warm: bool = True  # False if it reads something that differs between any two starts


def method(body, change, use="o.f(x)", before=""):
    return Kind(f"{before}\nclass K:\n " + body.replace("\n", "\n "), change, use)


def state(source, change, use="x * o.k"):
    return Kind(source, change, use, "S")


def variable(expr):
    return Kind("os.environ['NAME'] = 'V'", "os.environ['NAME'] = 'W'", f"x * float({expr})", "None")


def switch(setter, expr):
    return Kind(setter.format("(V > 2)"), setter.format("(W > 2)"), f"x * (2 if {expr} else 3)", "None")


CELL = "def make(k):\n def f(self, x): return x * k\n return f"
SCALED = "def scaled(k):\n def on(g):\n  @functools.wraps(g)\n  def f(*a): return g(*a) * k\n  return f\n return on"
DATA = "@dataclasses.dataclass{}\nclass K:\n {}"
RECODE = "{}.__code__ = (lambda {}: x * W).__code__"
FROZEN = DATA.format("(frozen=True)", "k: float") + "\nS = K(V)"
THAW = "object.__setattr__(S, 'k', W)"
TIMES = "x * o.k"

KINDS = {
    "default": method("def f(self, x, k=V): return x * k", "K.f.__defaults__ = (W,)"),
    "keyword default": method("def f(self, x, *, k=V): return x * k", "K.f.__kwdefaults__['k'] = W"),
    "list default": method("def f(self, x, k=[V]): return x * k[0]", "K.f.__defaults__[0][0] = W"),
    "constructor default": method("def __init__(self, k=V): self.k = k", "K.__init__.__defaults__ = (W,)", TIMES),
    "closure": method("f = make(V)", "K.f.__closure__[0].cell_contents = W", before=CELL),
    "decorator": method("@scaled(V)\ndef f(self, x): return x", "K.f.__closure__[1].cell_contents = W", before=SCALED),
    "decorated code": method(
        "@scaled(2)\ndef f(self, x): return x * V", RECODE.format("K.f.__wrapped__", "self, x"), before=SCALED
    ),
    "code": method("def f(self, x): return x * V", RECODE.format("K.f", "self, x")),
    "method": method("def f(self, x): return x * V", "K.f = lambda self, x: x * W"),
    "static method": method("@staticmethod\ndef f(x, k=V): return x * k", "K.f.__defaults__ = (W,)"),
    "class method": method("@classmethod\ndef f(cls, x, k=V): return x * k", "K.f.__func__.__defaults__ = (W,)"),
    "property": method("@property\ndef k(self, k=V): return k", "K.k.fget.__defaults__ = (W,)", TIMES),
    "call": method("def __call__(self, x, k=V): return x * k", "K.__call__.__defaults__ = (W,)", "o(x)"),
    "item": method("def __getitem__(self, i): return V", "K.__getitem__ = lambda self, i: W", "x * o[0]"),
    "truth": method("def __bool__(self): return V > 2", "K.__bool__ = lambda self: W > 2", "x * (2 if o else 3)"),
    "generator": method("def f(self, k=V): yield k", "K.f.__defaults__ = (W,)", "x * sum(o.f())"),
    "context manager": method(
        "@contextlib.contextmanager\ndef on(self, k=V): yield k\ndef f(self, x):\n with self.on() as k: return x * k",
        "K.on.__wrapped__.__defaults__ = (W,)",
    ),
    "raising method": method(
        "def g(self, k=V):\n if k > 2: raise ValueError\n"
        "def f(self, x):\n try: self.g()\n except ValueError: return -x\n return x",
        "K.g.__defaults__ = (W,)",
    ),
    "class attribute": method("k = V", "K.k = W", TIMES),
    "class dict": method("k = {'a': [V]}", "K.k['a'][0] = W", "x * o.k['a'][0]"),
    "computed name": method("k1 = V", "K.k1 = W", "x * getattr(o, 'k' + str(1))"),
    "nested class": method("class Inner: k = V", "K.Inner.k = W", "x * o.Inner.k"),
    "class's object": method("s = S()\ns.k = V", "K.s.k = W", "x * o.s.k", before="class S: pass"),
    "descriptor": method(
        "k = D()",
        "D.__get__.__defaults__ = (W,)",
        TIMES,
        before="class D:\n def __get__(self, obj, cls, k=V): return k",
    ),
    "global of a method": method("def f(self, x): return x * G", "G = W", before="G = V"),
    "hidden builtin": method(
        "def f(self, x): return x * abs(-2)", "abs = lambda k: W", before="if V > 2: abs = lambda k: 5"
    ),
    "base attribute": Kind("class B: k = V\nclass K(B): pass", "B.k = W", TIMES),
    "override": Kind(
        "class B:\n def f(self, x): return x\nclass M(B): pass\nclass K(M): pass\nif V > 2: M.f = lambda self, x: -x",
        "M.f = lambda self, x: x * W",
    ),
    "super": Kind(
        "class B:\n def f(self, x, k=V): return x * k\nclass K(B):\n def f(self, x): return super().f(x) + 1",
        "B.f.__defaults__ = (W,)",
    ),
    "bases": Kind(
        "class O: pass\nclass A(O): k = 2\nclass B(O): k = 3\nclass K(A if V > 2 else B): pass",
        "K.__bases__ = (A if W > 2 else B,)",
        TIMES,
    ),
    "dataclass": Kind(DATA.format("", "k: float = V"), "K.__init__.__defaults__ = (W,)", TIMES),
    "frozen dataclass": Kind(DATA.format("(frozen=True)", "k: float = V"), "K.__init__.__defaults__ = (W,)", TIMES),
    "slots": Kind(DATA.format("(slots=True)", "k: float = V"), "K.__init__.__defaults__ = (W,)", TIMES),
    "default factory": Kind(
        "def make(k=V): return k\n" + DATA.format("", "k: float = dataclasses.field(default_factory=make)"),
        "make.__defaults__ = (W,)",
        TIMES,
    ),
    "namedtuple": Kind("K = collections.namedtuple('K', 'k', defaults=[V])", "K.__new__.__defaults__ = (W,)", TIMES),
    "NamedTuple": Kind(
        "class K(typing.NamedTuple):\n j: int = 1\n def f(self, x, k=V): return x * k", "K.f.__defaults__ = (W,)"
    ),
    "enum value": Kind("class K(enum.Enum): A = V", "K.A._value_ = W", "x * o.value", "K.A"),
    "enum method": Kind(
        "class K(enum.Enum):\n A = 1\n def f(self, x, k=V): return x * k", "K.f.__defaults__ = (W,)", new="K.A"
    ),
    "dict of enums": Kind("class K(enum.Enum): A = 1\nT = {K.A: V}", "T[K.A] = W", "x * T[o]", "K.A"),
    "function": Kind("def f(x, k=V): return x * k", "f.__defaults__ = (W,)", "o(x)", "f"),
    "function attribute": Kind("def f(x): return x\nf.k = V", "f.k = W", TIMES, "f"),
    "builtin": Kind("f = torch.Tensor.relu if V > 2 else torch.Tensor.neg", "f = torch.Tensor.tanh", "o(x)", "f"),
    "partial": Kind("def g(x, k): return x * k\nf = functools.partial(g, k=V)", "f.keywords['k'] = W", "o(x)", "f"),
    "cached function": Kind(
        "G = V\n@functools.cache\ndef f(i): return G\nf(1)\nG = 9.0", "G = W; f.cache_clear()", "x * o(1)", "f"
    ),
    "autograd function": Kind(
        "class K(torch.autograd.Function):\n @staticmethod\n def forward(ctx, x, k=V): return x * k",
        "K.forward.__defaults__ = (W,)",
        "o.apply(x)",
        "K",
    ),
    "allow_in_graph": Kind("G = V\n@torch.compiler.allow_in_graph\ndef f(x): return x * G", "G = W", "o(x)", "f"),
    "assume_constant_result": Kind(
        "G = [V]\n@torch.compiler.assume_constant_result\ndef f(): return G[0]", "G[0] = W", "x * o()", "f"
    ),
    "equality": state(FROZEN, THAW, "x * (2 if o == K(2.0) else 3)"),
    "vars": state("class K: pass\nS = K()\nS.k = V", "S.k = W", "x * sum(vars(o).values())"),
    "shadowing attribute": state("class K: k = 1\nS = K()\nif V > 2: S.k = 5", "S.k = W"),
    "bound method": state(
        "class K:\n def f(self, x): return x * self.k\nS = K()\nS.k = V\nS = S.f", "S.__self__.k = W", "o(x)"
    ),
    "empty dict": state("S = {}\nif V > 2: S['k'] = 5", "S.update(k=W)", "x * o.get('k', 1)"),
    "empty object": state("class K: k = 1\nS = K()\nif V > 2: S.k = 5", "vars(S).update(k=W)"),
    "set": state("S = {V}", "S.clear(); S.add(W)", "x * max(o)"),
    "order": state(
        "S = collections.OrderedDict(a=2, b=3)\nif V > 2: S.move_to_end('a')",
        "S.move_to_end('a')",
        "x * next(iter(o.values()))",
    ),
    "tensor": state("S = torch.full([4], V)", "S.fill_(W)", "x * o"),
    "default tensor": method("def f(self, x, k=torch.full([4], V)): return x * k", "K.f.__defaults__[0].fill_(W)"),
    "getattr": method(
        "def __getattr__(self, name, k=V):\n if name != 'k': raise AttributeError\n return k",
        "K.__getattr__.__defaults__ = (W,)",
        TIMES,
    ),
    "metaclass": Kind("class M(type): k = V\nclass K(metaclass=M): pass", "M.k = W", "x * type(o).k"),
    "abc": Kind(
        "class A(abc.ABC): pass\nclass K: pass\nif V > 2: A.register(K)",
        "A.register(K)",
        "x * (2 if isinstance(o, A) else 3)",
    ),
    "function name": Kind("def f(): pass\nf.__name__ = 'K' * int(V)", "f.__name__ = 'KKK'", "x * len(o.__name__)", "f"),
    "hasattr function": Kind("def f(): pass\nif V > 2: f.k = 1", "f.k = 1", "x * (2 if hasattr(o, 'k') else 3)", "f"),
    "hasattr class": Kind("class K: pass\nif V > 2: K.k = 1", "K.k = 1", "x * (2 if hasattr(o, 'k') else 3)"),
    "signature": Kind(
        "def f(k=V): pass", "f.__defaults__ = (W,)", "x * inspect.signature(o).parameters['k'].default", "f"
    ),
    "enum attribute": Kind("class K(enum.Enum): A = 1\nK.A.k = V", "K.A.k = W", TIMES, "K.A"),
    "made module": Kind(
        "class K(torch.nn.Module):\n def forward(self, x, k=V): return x * k", "K.forward.__defaults__ = (W,)", "o(x)"
    ),
    "inner import": Kind(
        "M = sys.modules['m_NAME'] = types.ModuleType('m_NAME')\nM.k = V\ndef f():\n from m_NAME import k\n return k",
        "M.k = W",
        "x * o()",
        "f",
    ),
    "environ copy": variable("dict(os.environ)['NAME']")._replace(warm=False),
    "autocast dtype": switch(
        "torch.set_autocast_dtype('cpu', torch.half if {} else torch.bfloat16)",
        "torch.get_autocast_dtype('cpu') == torch.half",
    ),
    "cached method": method(
        "@functools.cache\ndef g(self, k=V): return k",
        "K.g.__wrapped__.__defaults__ = (W,); K.g.cache_clear()",
        "x * o.g()",
    ),
    "tensor method": Kind("G = V\ntorch.Tensor.m_NAME = lambda x: x * G", "G = W", "x.m_NAME()", "None"),
    "getenv": variable("os.getenv('NAME')"),
    "environ": variable("os.environ['NAME']"),
    "computed variable": variable("os.getenv('NAME'.lower().upper(), 1)"),
    "deterministic": switch("torch.use_deterministic_algorithms({})", "torch.are_deterministic_algorithms_enabled()"),
    "cudnn": switch("torch.backends.cudnn.benchmark = {}", "torch.backends.cudnn.benchmark"),
    "tf32": switch("torch.backends.cuda.matmul.allow_tf32 = {}", "torch.backends.cuda.matmul.allow_tf32"),
    "autocast cache": switch("torch.set_autocast_cache_enabled({})", "torch.is_autocast_cache_enabled()"),
    "fast path": switch("torch.backends.mha.set_fastpath_enabled({})", "torch.backends.mha.get_fastpath_enabled()"),
}

# What the module defines, what a block's constructor does, and the expression that then gives the object.
OWNERS = {
    "made in the forward": ("", "pass", "NEW"),
    "an attribute": ("", "self.held = NEW", "block.held"),
    "a private attribute": ("", "self._held = NEW", "block._held"),
    "in a container": ("", "self.held = {'a': [NEW]}", "block.held['a'][0]"),
    "a global": ("HELD = NEW", "pass", "HELD"),
    "a default": ("def get(o=NEW): return o", "pass", "get()"),
    "a closure": ("get = (lambda o: lambda: o)(NEW)", "pass", "get()"),
    "a member of a made object": ("class Box: held = [NEW]", "pass", "Box().held[0]"),
}

# The rest of the class `Block`. BODY needs `block` and `x`.
PLACES = {
    "the forward": " def forward(block, x): BODY",
    "a function": " def forward(self, x): return apply(self, x)\ndef apply(block, x): BODY",
    "a nested function": " def forward(block, x):\n  def apply(x): BODY\n  return [apply(y) for y in [x]][0]",
    "a base": " def forward(block, x): BODY\nclass Block(Block):\n def forward(self, x): return super().forward(x)",
    "a made object": " def forward(self, x): return Made().go(self, x)\nclass Made:\n def go(self, block, x): BODY",
    "a hook": (
        " def forward(self, x): return self.layer(x)\n"
        " def set_up(block):\n  def hook(module, args, x): BODY\n  block.layer.register_forward_hook(hook)"
    ),
}

UNTRACEABLE = ("vars", "builtin") if older_than("torch", "2.13") else ()  # for the Dynamo of those releases
