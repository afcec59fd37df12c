"""The contenders in plain PyTorch. They slice tensors, which is faster than a `DataLoader`."""

import itertools
from collections.abc import Iterator
from typing import Any

from benchmarks import networks
from benchmarks.networks import Widths
from benchmarks.race import Clock


def ensemble(clock: Clock, network: Widths, batch: int, steps: int, members: int) -> None:
    import torch

    epochs = _epochs(clock, network, batch, steps)
    models = [_build(network, torch.nn.ReLU) for _ in range(members)]
    stacked, _ = torch.func.stack_module_state(models)
    optimizer = torch.optim.SGD(stacked.values(), 0.05, momentum=0.9)

    def loss(weights: Any, x: Any, y: Any) -> Any:
        logits = torch.func.functional_call(models[0], weights, (x,))
        return torch.nn.functional.cross_entropy(logits, y)

    losses = torch.vmap(loss, in_dims=(0, None, None))
    for epoch in epochs:
        float(sum(_descend(optimizer, losses(stacked, x, y).sum()) for x, y in epoch))


def gan(clock: Clock, pair: tuple[Widths, Widths], batch: int, steps: int) -> None:
    import torch
    from torch.nn.functional import softplus

    epochs = _epochs(clock, pair[1], batch, steps)
    generator, discriminator = (_build(widths, lambda: torch.nn.LeakyReLU(0.2)) for widths in pair)
    generator.append(torch.nn.Sigmoid())
    for_generator, for_discriminator = (
        torch.optim.Adam(network.parameters(), 2e-4, (0.5, 0.999))
        for network in (generator, discriminator)
    )
    for epoch in epochs:
        total = 0
        for real, _ in epoch:
            with torch.no_grad():
                fake = generator(torch.randn(batch, 64, device=real.device))
            logits = discriminator(torch.cat([real, fake]))
            loss = softplus(-logits[:batch]).mean() + softplus(logits[batch:]).mean()
            total += _descend(for_discriminator, loss)
            discriminator.requires_grad_(False)
            logits = discriminator(generator(torch.randn(batch, 64, device=real.device)))
            total += _descend(for_generator, softplus(-logits).mean())
            discriminator.requires_grad_(True)
        float(total)


def _descend(optimizer: Any, loss: Any) -> Any:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def _device() -> Any:
    import torch

    return torch.accelerator.current_accelerator(check_available=True) or "cpu"


def _build(widths: Widths, activation: Any) -> Any:
    import torch

    linear = [torch.nn.Linear(a, b) for a, b in itertools.pairwise(widths)]
    layers = [layer for each in linear for layer in (each, activation())][:-1]
    return torch.nn.Sequential(*layers).to(_device())


def _epochs(clock: Clock, network: Widths, batch: int, steps: int) -> Iterator[Any]:
    import torch

    x, y = (torch.from_numpy(a).to(_device()) for a in networks.examples(network, batch * steps))
    clock.start(steps)

    def epochs() -> Iterator[Any]:
        while True:
            clock.tick()
            yield ((x[rows], y[rows]) for rows in torch.randperm(len(x)).split(batch))

    return epochs()
