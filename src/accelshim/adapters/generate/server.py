"""Stands in for the calls of a language model: a call with a cache is compiled, or is stock's with a reason."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, EncoderDecoderCache, StaticCache
from transformers.generation import GenerationMode

from accelshim._torch_private.modules import call_with_hooks, hooks
from accelshim.adapters.compat import transformers as compat
from accelshim.adapters.generate import gate
from accelshim.adapters.generate.blocks import Blocks
from accelshim.adapters.generate.cache.buffers import Buffers, self_attention, why_not_buffered
from accelshim.adapters.generate.decoding import Call, Decoding, Outlook, Route
from accelshim.adapters.generate.host import host_for
from accelshim.adapters.generate.joining import Joiner
from accelshim.adapters.generate.sizes import cache_length
from accelshim.adapters.generate.trial import DIFFERS, KEEPS_STATE, first_of_its_kind
from accelshim.adapters.generate.whole_model import WholeModel
from accelshim.base.thread_state import PerThread
from accelshim.compiler.build_queue import WARMING_UP
from accelshim.dispatch import torch_state
from accelshim.dispatch.failures import Streak
from accelshim.dispatch.model_call import ALL_EAGER, MODEL_CALL, as_model_call, run_eager
from accelshim.dispatch.model_state import ModelState

_ONE_TOKEN_AT_A_TIME = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
_USELESS = "none of it could be compiled, so it runs as transformers' own; the fallbacks say why"


class Loop:
    """One call of `generate`. `loans` are the caches whose contents stay in our buffers until it ends."""

    def __init__(self, model: Any, server: Server, route: Route, config: Any, arguments: Mapping[str, Any]) -> None:
        self.model, self.server, self.route = model, server, route
        self.mode = config.get_generation_mode(arguments.get("assistant_model"))
        self.is_on_host = host_for(model.device) != model.device
        self.loans: dict[Any, Decoding] = {}
        self.own_cache: Any = None
        given = self_attention(gate.cache_among(arguments))
        self.is_static = isinstance(given, StaticCache) or config.cache_implementation in gate.STATIC_CACHES
        self._keeps_room = self.is_on_host and given is not None  # its length was chosen to serve many calls
        # Every other kind of call passed strict=True by running eager, in an earlier release, and so must still pass.
        plain = route.has_plain_masks and not route.is_recurrent and not config.is_assistant
        self.is_strict = self.is_static and self.mode in _ONE_TOKEN_AT_A_TIME and plain

    def begin(self, config: Any, cache: Any, end: int) -> None:
        """`generate` has made its cache, or taken the caller's, and will put up to `end` tokens in it."""
        if isinstance(decoding := self.server.decoding(self.model, cache, self), str):
            return
        self.own_cache, config.compile_config = cache, None  # a bare one only asks for compiling, which we do
        end = max(end, config.max_cache_len or 0, (decoding.buffers.room or 0) * self._keeps_room)
        decoding.outlook = Outlook(
            end=end,
            reserves_all=self.server.is_prepared_for(end) or self.is_static or self.is_on_host,
            chunk=config.prefill_chunk_size,
            beams=config.num_beams or 1,
            reads_last_logits=self.mode is not GenerationMode.ASSISTED_GENERATION,
        )

    def end_loans(self) -> None:
        while self.loans:
            self.loans.popitem()[1].buffers.store()


LOOP: PerThread[Loop | None] = PerThread(None)


class Server:
    """Only the model keeps it alive."""

    def __init__(self, where: str, state: ModelState) -> None:
        self.where, self.state, self.ledger = where, state, state.compiler.ledger
        self.blocks = Blocks(where, state)
        self._prefill, self._decode = (WholeModel(f"{where}.generate, {part}", state) for part in ("prefill", "decode"))
        self._joined = WholeModel(f"{where}.generate, decode", state, Joiner)
        self._between_calls: weakref.WeakKeyDictionary[Any, Decoding] = weakref.WeakKeyDictionary()
        self._verdicts: dict[Hashable, str | None] = {}  # for each kind of call that was tried: why it failed, or None
        self._differs: str | None = None
        self._warmed_lengths: set[int] = set()
        self._useless: Hashable = None  # the model as it was when nothing in it compiled
        self._streak = Streak()  # of the calls since then, most of which need not look at the model

    def __call__(self, proceed: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
        if not self.keeps_cache(model, kwargs):
            return proceed(*args, **kwargs)
        return call_with_hooks(model, self.forward, args, kwargs)

    def keeps_cache(self, model: Any, kwargs: Any) -> bool:
        """Whether this call is the server's. Any other is compiled by region, or is eager."""
        if ALL_EAGER.value:
            return False
        if gate.cache_among(kwargs) is not None:
            return True
        wanted = kwargs.get("use_cache")
        return getattr(model.config.get_text_config(decoder=True), "use_cache", True) if wanted is None else wanted

    def forward(self, model: Any, args: Any, kwargs: Any) -> Any:
        """`model.forward(*args, **kwargs)`, for a call that `keeps_cache`."""
        names = _parameters(type(model).forward)
        keywords = {**dict(zip(names, args, strict=False)), **kwargs} if args else kwargs
        loop = LOOP.value if LOOP.value is not None and LOOP.value.model is model else None
        reason = torch_state.why_eager(model, args, kwargs) or gate.why_not_outputs(model, keywords)
        if reason is None and (compat.CACHE not in names or len(keywords) < len(args) + len(kwargs)):
            reason = "its forward does not take transformers' usual arguments"
        outcome = reason or self._compiled(model, keywords, loop)
        if not isinstance(outcome, str):
            return outcome if _wants_dict(model, keywords) else outcome.to_tuple()
        if loop is not None and loop.is_on_host:
            kwargs = {
                key: value.to(model.device) if isinstance(value, Tensor) else value for key, value in kwargs.items()
            }
        eager = functools.partial(as_model_call, self.state, lambda: model.forward(*args, **kwargs), args, kwargs)
        return run_eager(self.state, self.where, outcome, eager)

    def route(self, model: Any, is_new_text: bool) -> Route | str:
        """How the model runs as it is now, or why it is left to transformers."""
        if self._useless is not None:
            if not is_new_text or self._streak.skips((), {}):
                return _USELESS
            if self._useless == _outline(model):
                self._streak.failed(model, (), {})
                return _USELESS
            self._useless, self._streak = None, Streak()
        if reason := gate.why_not_model(model, self.state.compiler.options):
            return reason
        survey, windows, recurrent = self.blocks.survey(model), gate.windows(model), gate.is_recurrent(model)
        reason = gate.moving_rope(model)
        is_stock = survey.stock and not reason  # a hook, or any other code of the user's, must see the prompt as it is
        plain = gate.has_plain_masks(model)
        if not plain and not survey.stock:
            return (
                "it must be compared with eager before it is trusted with a padded cache, and your code would run twice"
            )
        facts = windows, is_stock, is_stock and not recurrent, plain and not recurrent, recurrent, not plain
        if model.config.is_encoder_decoder or not set(range(len(windows))) <= set(survey.layers):
            return Route(self._prefill, self._decode, *facts)
        if survey.hooked_outside:
            reason = "hooks on its blocks, or between them, run as Python"
        if reason:
            self.ledger.note(f"{self.where}.generate", f"each step runs block by block, because {reason}")
        return Route(None, None if reason else self._joined, *facts)

    def declines_again(self, model: Any) -> str | None:
        """Why `generate` is stock's, where that is known without looking at its arguments."""
        return _USELESS if self._useless is not None and self.route(model, is_new_text=True) is _USELESS else None

    def decoding(self, model: Any, cache: Any, loop: Loop | None, count: int = 0) -> Decoding | str:
        """What serves the calls on `cache`, or why nothing does. `count` is the number of tokens at hand."""
        if not isinstance(cache, Cache):
            return f"the cache is a {type(cache).__name__}; a DynamicCache or a StaticCache is compiled"
        if loop is not None and (decoding := loop.loans.get(cache)) is not None and decoding.buffers.is_lent:
            return decoding
        known = (loop and loop.loans.pop(cache, None)) or self._between_calls.pop(cache, None)
        if loop is not None and self._useless is not None:
            return _USELESS
        if (
            loop is not None or known is None or count > 1 or self._useless is not None
        ):  # a single token is not padded, and has its own guards
            route = loop.route if loop else self.route(model, is_new_text=not cache.get_seq_length())
        else:
            route = known.route
        if isinstance(route, str):
            return route
        if reason := why_not_buffered(cache, route.windows):
            return reason
        if known is None or known.place != model.device or not known.buffers.serves(cache):
            known = Decoding(Buffers(cache, route.windows, model.device), route, Outlook())
        known.route = route
        if loop is not None:
            loop.loans[cache] = known
            known.buffers.lend()
        return known

    def is_prepared_for(self, tokens: int) -> bool:
        """Whether a cache of this length should be made at once, since one that grows would meet unprepared lengths."""
        compiler = self.state.compiler
        if WARMING_UP.value:
            self._warmed_lengths.add(cache_length(tokens))
        return cache_length(tokens) in self._warmed_lengths or compiler.forbidden or compiler.package is not None

    def model_call(self, run: Callable[[], Any], is_strict: bool, kwargs: Mapping[str, Any] = {}) -> Any:
        """`run` as one call of the model. Without `is_strict`, its fallbacks are reported but do not raise."""

        def lenient() -> Any:
            call = MODEL_CALL.value
            assert call is not None
            before, result = call.refused, run()
            call.refused = before
            return result

        return as_model_call(self.state, run if is_strict else lenient, (), kwargs)

    def _compiled(self, model: Any, keywords: dict[str, Any], loop: Loop | None) -> Any:
        """The output, or why this call must be stock's. In that case the cache is as it was."""
        given = cache = gate.cache_among(keywords)
        call = Call(model, {name: value for name, value in keywords.items() if name not in compat.OLD_CACHE_NAMES})
        if given is None:
            cache = DynamicCache(config=model.config.get_text_config(decoder=True))
        reads_encoder = "encoder_hidden_states" in call.others or (given is None and model.config.is_encoder_decoder)
        if reads_encoder and type(cache) is DynamicCache and not cache.get_seq_length():  # as the model itself would
            if loop is not None and cache in loop.loans:
                loop.loans.pop(cache).buffers.store()
            cache = EncoderDecoderCache(cache, DynamicCache(config=model.config.get_text_config(decoder=True)))
        if isinstance(decoding := self.decoding(model, cache, loop, call.count), str):
            return decoding
        buffers, start = decoding.buffers, decoding.buffers.length
        decoding.outlook.continues = given is not None
        if reason := call.why_not(start) or _growing_input(decoding, call):
            buffers.store()
            return reason
        plan, route = decoding.plan(model, call), decoding.route
        compares = route.is_unproven and not (call.unknown and compat.declares_static_shapes(model))
        risks = compares and (plan.capacity, call.mask is not None and not bool(call.mask.all()))
        kind = (*call.per_token, *call.others, call.count > 1, start > 0, call.mask is None, risks)
        if reason := self._verdicts.get(kind) or self._differs:
            buffers.store()
            return reason
        _check_fit(buffers, call)
        is_strict = loop is not None and loop.is_strict and cache is loop.own_cache and not call.unknown
        calls_before = self.ledger.totals["compiled_calls"]

        def run() -> Any:
            return self.model_call(lambda: decoding.forward(model, call, plan, cache), is_strict, keywords)

        try:
            if kind in self._verdicts:
                decoding.twin, output = None, run()
            else:
                output, self._verdicts[kind] = first_of_its_kind(run, model, keywords, cache, decoding, compares)
        finally:
            if loop is None:
                buffers.store(compact=False)
                decoding.release()
                self._between_calls[cache] = decoding
            elif buffers.is_loaded:  # a trial's copy of the cache ended the loan, and the loop may now reorder or crop
                buffers.lend()
        if reason := self._verdicts[kind]:
            self.ledger.eager(self.where, reason)
            # The fault may lie in what an earlier kind of call left.
            if reason == KEEPS_STATE or (reason == DIFFERS and not call.unknown):
                self._differs = reason
        elif call.count == 1 and self.ledger.totals["compiled_calls"] == calls_before:
            self._give_up(model, buffers)
        return output

    def _give_up(self, model: Any, buffers: Buffers) -> None:
        """Eager code is slower on a padded cache than on its own."""
        if not self.state.compiler.forbidden:
            self._useless = _outline(model)
            buffers.store()


def _check_fit(buffers: Buffers, call: Call) -> None:
    if buffers.room is not None and buffers.length + call.count > buffers.room:
        raise IndexError(
            f"The static cache has room for {buffers.room} tokens, and this call needs {buffers.length + call.count}. "
            "Make it with a larger max_cache_len."
        )
    if not buffers.is_loaded and (held := buffers.static_batch()) not in (None, call.batch):
        raise ValueError(f"The static cache was made for a batch of {held}, and this call has {call.batch} sequences.")


def _growing_input(decoding: Decoding, call: Call) -> str | None:
    """An input that grows from token to token would cost a build for each."""
    if call.count > 1 or not call.unknown:
        return None
    before, now = decoding.unknown_shapes, {name: getattr(call.others[name], "shape", None) for name in call.unknown}
    decoding.unknown_shapes = now
    grown = [name for name in now if before and before.get(name, now[name]) != now[name]]
    return f"its input {grown[0]} grows with the text, and it is not known how to pad that" if grown else None


def _outline(model: Any) -> tuple[Any, ...]:
    """It changes with what could make a model compile that did not."""
    modules = [(type(module), len(hooks(module)), "forward" in vars(module)) for module in model.modules()]
    return *modules, *((type(weight), weight.dtype, weight.device) for weight in model.parameters())


def _wants_dict(model: Any, keywords: Mapping[str, Any]) -> bool:
    wanted = keywords.get("return_dict")
    return model.config.return_dict if wanted is None else wanted


@functools.lru_cache(maxsize=64)
def _parameters(forward: Callable[..., Any]) -> tuple[str, ...]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)
