"""Attention as a boundary: your function runs as it is, and the rest of each block is compiled around it."""

import torch
import torch.nn.functional as F

import accelshim
from accelshim.testing.pipelines import tiny_inputs, tiny_pipeline

largest_scores = []


@accelshim.boundary(like="query")
def watched_attention(query, key, value):
    largest_scores.append((query @ key.mT).max().item())  # no compiler could trace this line
    return F.scaled_dot_product_attention(query, key, value)


class Processor:
    def __call__(self, attn, hidden_states, **_):
        projections = (layer(hidden_states) for layer in (attn.to_q, attn.to_k, attn.to_v))
        query, key, value = (x.unflatten(-1, (attn.heads, -1)).transpose(1, 2) for x in projections)
        return attn.to_out[0](watched_attention(query, key, value).transpose(1, 2).flatten(2))


pipe = accelshim.enable_accel(tiny_pipeline("pixart-sigma"), strict=True)
for block in pipe.transformer.transformer_blocks:
    block.attn1.set_processor(Processor())
picture = pipe(**tiny_inputs("pixart-sigma"), generator=torch.Generator().manual_seed(0))[0]
print(f"{len(largest_scores)} calls of the boundary; the largest score was {max(largest_scores):.2f}")
print(accelshim.accel_report(pipe))
