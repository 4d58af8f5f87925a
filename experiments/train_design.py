"""Tune light levels, switch times and sample times with Adam, on minibatches of the prior."""

import argparse

import torch
from tqdm import trange

import fsptorch as ft

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--batch", type=int, default=16)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--device")
args = parser.parse_args()

model = ft.Model(
    [" -> M; k * light^2 / (K^2 + light^2)", "M -> ; g * M", "M -> M + P; c * M", "P -> ; d * P"],
    {"k": 2, "K": 0.4, "g": 0.1, "c": 20, "d": 0.02},
    inputs={"light": 0.0},
)
prior = ft.Prior({name: ft.lognormal(value, fold=2) for name, value in model.parameters.items()})
light = ft.Switch([0.01, 1], continuous=True, switches=3, shortest_pulse=5)
lab = ft.Lab(horizon=240, observe=["P"], inputs={"light": light}, samples=5, spacing=5, cells=500)

objective = ft.DesignObjective(model, lab, method=ft.SampleMoments(), device=args.device)
optimiser = torch.optim.Adam(objective.parameters(), lr=0.02, maximize=True)
cooling = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, args.steps)
held_out = prior.sample(256, seed=args.seed)
print(f"Before: mean ln D = {objective(held_out).item():.3f}")

for step in trange(args.steps, disable=None):
    optimiser.zero_grad()
    objective(prior.sample(args.batch, seed=args.seed + 1 + step)).backward()
    optimiser.step()
    cooling.step()
    objective.constrain()

print(*objective.experiments())
print(f"After: mean ln D = {objective(held_out).item():.3f}")
