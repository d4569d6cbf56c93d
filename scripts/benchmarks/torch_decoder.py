"""The decoder of `decoders` in PyTorch, trained as nanoGPT trains it on a CPU."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional as F


def one_run(case: Any, windows: np.ndarray, rate: float, seed: int) -> list[float]:
    """The loss on all windows at the start and at the end. It keeps to one core."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    (layers, heads, width, context), data = case.shape, torch.from_numpy(windows).long()
    sizes = [(65, width), (context, width)]
    sizes += layers * [(o * width, i * width) for i, o in ((1, 3), (1, 1), (1, 4), (4, 1))]
    matrices = [torch.nn.Parameter(0.02 * torch.randn(size)) for size in sizes]
    scales = [torch.nn.Parameter(torch.ones(width)) for _ in range(2 * layers + 1)]

    def loss(batch: torch.Tensor) -> torch.Tensor:
        (tokens, positions, *rest), norms = matrices, iter(scales)
        x = F.embedding(batch[:, :-1], tokens) + positions
        for qkv, out, up, down in zip(*[iter(rest)] * 4, strict=True):
            h = F.linear(F.layer_norm(x, (width,), next(norms)), qkv)
            q, k, v = (y.unflatten(-1, (heads, -1)).transpose(1, 2) for y in h.split(width, -1))
            h = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + F.linear(h.transpose(1, 2).flatten(2), out)
            x = x + F.linear(F.gelu(F.linear(F.layer_norm(x, (width,), next(norms)), up)), down)
        logits = F.linear(F.layer_norm(x, (width,), next(norms)), tokens)
        return F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())

    measured = torch.no_grad()(lambda: loss(data).item())
    optimizer = torch.optim.AdamW([*matrices, *scales], rate, weight_decay=1e-4, fused=True)
    first = measured()
    for rows in torch.randint(len(data), (case.steps, case.batch_size)):
        loss(data[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [first, measured()]
