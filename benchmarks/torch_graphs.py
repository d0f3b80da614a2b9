"""The graph networks' steps in PyTorch: on cuSPARSE for a GCN, and on PyG's ops for attention."""

from collections.abc import Callable
from typing import Any

from benchmarks.workload import torch_graph


def _step(layers: Any, x: Any, layer: Callable[..., Any]) -> Callable[[], Any]:
    import torch

    torch.backends.cuda.matmul.allow_tf32 = True  # as JAX's default precision does
    weights = [w.requires_grad_() for own in layers for w in own]

    def run() -> Any:
        h = x
        for own in layers:
            h = layer(h, *own).relu()
        return torch.autograd.grad(h.square().mean(), weights)

    return run


def gcn(layers: Any, x: Any, norms: Any, sources: Any, targets: Any) -> Callable[[], Any]:
    """Both directions are sorted ahead of time."""
    import torch

    def matrix(rows: Any, columns: Any) -> Any:
        rows, order = rows.sort(stable=True)
        starts = torch.searchsorted(rows, torch.arange(len(x) + 1, device=x.device).int()).int()
        return torch.sparse_csr_tensor(starts, columns[order], norms[order], (len(x), len(x)))

    adjacency, transposed = matrix(targets, sources), matrix(sources, targets)

    class Product(torch.autograd.Function):
        forward = staticmethod(lambda _, h: adjacency @ h)
        backward = staticmethod(lambda _, gradient: transposed @ gradient)

    return torch_graph(_step(layers, x, lambda h, w: Product.apply(h @ w)))


def _attend(logits: Any, value: Any, sources: Any, targets: Any) -> Any:
    from torch_geometric.utils import scatter, softmax

    weights = softmax(logits, targets, num_nodes=len(value))[..., None]
    messages = weights * value.view(len(value), logits.shape[1], -1).index_select(0, sources)
    return scatter(messages, targets, dim_size=len(value)).view(value.shape)


def gat(layers: Any, x: Any, _: Any, sources: Any, targets: Any) -> Callable[[], Any]:
    import torch

    sources, targets = sources.long(), targets.long()

    def layer(h: Any, w: Any, as_source: Any, as_target: Any) -> Any:
        sums = (h @ as_source).index_select(0, sources) + (h @ as_target).index_select(0, targets)
        return _attend(torch.nn.functional.leaky_relu(sums, 0.2), h @ w, sources, targets)

    return _step(layers, x, layer)


def transformer(
    layers: Any, x: Any, _: Any, sources: Any, targets: Any, heads: int = 4
) -> Callable[[], Any]:
    sources, targets = sources.long(), targets.long()

    def layer(h: Any, *weights: Any) -> Any:
        query, key, value = (h @ w for w in weights)
        products = query.index_select(0, targets) * key.index_select(0, sources)
        logits = products.view(len(sources), heads, -1).sum(-1) * (h.shape[1] / heads) ** -0.5
        return _attend(logits, value, sources, targets)

    return _step(layers, x, layer)
