"""Calls that go wrong if the model is given anything but what eager gives it. Each takes a model, and gives a result.

`CASES` has each one's model too. They run on the CPU and on the emulated Neuron.
"""

import torch
import transformers

from accelshim.adapters.compat.transformers import CACHE
from tests.generate.models import prompt, tiny

CASES = {}
_SMALL = {
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def case(make):
    def register(call):
        CASES[call.__name__] = make, call
        return call

    return register


def llama(**settings):
    return lambda: tiny("llama", **settings)


def ids(model, length, batch=1):
    return prompt(*[length] * batch, seed=length)["input_ids"].to(model.device)


def generated(model, tokens, **more):
    settings = {"max_new_tokens": 3, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
    return [step.cpu() for step in model.generate(tokens, **settings, **more).logits]


@case(llama())
def a_keyword_makes_attention_bidirectional(model):
    return model(ids(model, 10), is_causal=False).logits


@case(llama())
def an_attribute_makes_attention_bidirectional(model):
    for layer in model.model.layers:
        layer.self_attn.is_causal = False
    return model(ids(model, 10)).logits, generated(model, ids(model, 10))


@case(lambda: tiny("bloom"))
def the_loss_of_a_left_padded_batch(model):
    text = dict(prompt(6, 10))
    text["labels"] = text["input_ids"].masked_fill(text["attention_mask"] == 0, -100)
    return model(**{name: value.to(model.device) for name, value in text.items()}).loss


@case(lambda: tiny("gpt_neo", attention_types=[[["global", "local"], 1]], window_size=8))
def local_attention_on_a_long_text_and_then_a_short_one(model):
    return [model(ids(model, length)).logits for length in (100, 10)], generated(model, ids(model, 10))


def _bigbird():
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
    return tiny("bigbird_pegasus", **sizes, block_size=4, num_random_blocks=1, init_std=0.2)


@case(_bigbird)
def an_encoder_whose_blocks_of_attention_follow_its_length(model):
    return generated(model, ids(model, 70))


@case(llama(attn_implementation="eager"))
def a_hook_records_the_attention_weights(model):
    seen = []
    model.model.layers[0].self_attn.register_forward_hook(lambda module, inputs, output: seen.append(output[1]))
    model(ids(model, 5))
    return seen


@case(llama())
def a_hook_inside_a_block_goes_by_the_mask(model):
    def shift(module, args, kwargs, output):
        return output[0] + (kwargs["attention_mask"] is None), None

    model.model.layers[0].self_attn.register_forward_hook(shift, with_kwargs=True)
    mask = torch.ones(1, 7, dtype=torch.long).to(model.device)
    cache = model(ids(model, 6), attention_mask=mask[:, :6])[CACHE]
    return model(ids(model, 1), attention_mask=mask, **{CACHE: cache}).logits


def _classifier():
    torch.manual_seed(0)
    return transformers.LlamaForSequenceClassification(tiny("llama", use_cache=False).config).eval()


@case(_classifier)
def a_classifier_loses_its_padding_token(model):
    for length in (5, 6, 7):
        model(ids(model, length))
    model.config.pad_token_id = None
    return model(ids(model, 9)).logits


@case(llama())
def kept_values_outlive_an_edit_of_the_cache(model):
    cache = model(ids(model, 10))[CACHE]
    model(ids(model, 1), **{CACHE: cache})
    kept = cache.layers[0].values
    model(ids(model, 1), **{CACHE: cache})
    cache.layers[0].values[:, :, 2] = 0
    return kept


@case(llama())
def a_hook_prunes_the_cache(model):
    def prune(module, args, kwargs, output):
        if kwargs["hidden_states"].shape[1] > 1:
            layer = kwargs[CACHE].layers[module.layer_idx]
            layer.keys, layer.values = layer.keys[:, :, ::2], layer.values[:, :, ::2]

    for block in model.model.layers:
        block.self_attn.register_forward_hook(prune, with_kwargs=True)
    return generated(model, ids(model, 20))


@case(llama())
def a_hook_edits_the_cache_at_each_token(model):
    def edit(module, args, kwargs, output):
        layer = kwargs[CACHE].layers[module.layer_idx]
        layer.values[:, :, :1] *= 0.5
        layer.keys = layer.keys * 1.1

    model.model.layers[1].self_attn.register_forward_hook(edit, with_kwargs=True)
    return generated(model, ids(model, 9))


def _bert_to_bert():
    torch.manual_seed(0)
    halves = [transformers.BertConfig(**_SMALL, max_position_embeddings=64) for _ in range(2)]
    return transformers.EncoderDecoderModel(transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*halves))


@case(lambda: _bert_to_bert().eval())
def an_input_at_the_encoders_limit(model):
    return generated(model, ids(model, 64), decoder_start_token_id=1)


def _idefics():
    torch.manual_seed(0)
    vision = {"embed_dim": 16, "image_size": 8, "patch_size": 4, "intermediate_size": 16}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.IdeficsConfig(**_SMALL, additional_vocab_size=2, vision_config=vision)
    return transformers.IdeficsForVisionText2Text(config).eval()


@case(_idefics)
def tokens_that_lie_in_a_second_table(model):
    tokens = torch.tensor([[1, 97, 98, 97, 5, 6]])
    more = {"attention_mask": torch.ones_like(tokens), "pixel_values": torch.ones(1, 1, 3, 8, 8)}
    more["image_attention_mask"] = torch.ones(1, 6, 1, dtype=torch.long)
    return generated(model, tokens.to(model.device), **{name: value.to(model.device) for name, value in more.items()})


def _two_heads():
    torch.manual_seed(0)
    return transformers.GPT2DoubleHeadsModel(tiny("gpt2").config).eval()


@case(_two_heads)
def a_further_output_at_two_lengths(model):
    return [model(ids(model, length)).mc_logits for length in (16, 10)]


@case(lambda: tiny("opt", ffn_dim=48, word_embed_proj_dim=32))
def positions_from_the_mask_on_a_long_text_and_then_a_short_one(model):
    texts = [ids(model, length) for length in (100, 10)]
    return [model(tokens, attention_mask=torch.ones_like(tokens)).logits for tokens in texts]


def compare(name, enable):
    """Runs a case on the model that `enable` makes of a copy, and on its eager twin. Returns that model."""
    make, call = CASES[name]
    model = enable(make())
    with torch.no_grad():
        ours, theirs = call(model), call(make())
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0, check_device=False)
    return model
