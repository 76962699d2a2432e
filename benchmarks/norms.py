"""`example_norms` beside PyTorch's `vmap(grad)`."""

import numpy as np

import tfgradkit as gk
from benchmarks import networks
from benchmarks.timing import against, race, show

EXAMPLES = 50_000


def pytorch_norms(name, images, labels, size, device):
    import torch
    from torch.func import functional_call, grad, vmap

    model = networks.in_pytorch(name).to(device)
    weights = {key: value.detach() for key, value in model.named_parameters()}

    def loss(weights, image, label):
        logits = functional_call(model, weights, image[None])
        return torch.nn.functional.cross_entropy(logits, label[None])

    each = vmap(grad(loss), (None, 0, 0))
    parts = [torch.from_numpy(x).split(size) for x in (images, labels)]

    def norms(*batch):
        per_weight = [g.flatten(1).norm(dim=1) for g in each(weights, *batch).values()]
        return torch.stack(per_weight).norm(dim=0)

    return lambda: torch.cat([norms(*(x.to(device) for x in batch)) for batch in zip(*parts)]).cpu()


def table(device="cpu"):
    """Whole calls, so tfgradkit's include their tracing. PyTorch gets the better of two batches."""
    images = np.random.default_rng(0).random((EXAMPLES, 28, 28), "float32")
    labels, rows = np.zeros(EXAMPLES, "int64"), []
    for name in networks.NETWORKS:
        model = networks.compiled(name, "sgd")
        times = race(
            {
                "gk": lambda model=model: gk.example_norms(model, images, labels),
                **{size: pytorch_norms(name, images, labels, size, device) for size in (64, 256)},
            }
        )
        best = min((64, 256), key=lambda size: np.median(times[size]))
        rows.append([name, times["gk"] / 1e3, against(times, best)])
    show(f"The norms of {EXAMPLES:,} examples", ["network", "s", "PyTorch"], rows)
