"""Ruess et al.'s Table 1: the switches and ten times that tell most about one parameter.

It prints, last, a line of JSON. The gene is on at 0, and flips at each of the switches.
"""

import argparse
import json

import fsptorch as ft

FREE = ["mu_a", "V_a", "c", "r"]
GENE = ft.Model(
    [" -> M; a * g", "M -> ; b * M", "M -> M + P; c * M", "P -> ; d * P"],
    {"mu_a": 0.5, "V_a": 0.1, "c": 0.5, "r": 0.005, "b": 0.03, "d": 0.04},
    inputs={"g": 1},
    extrinsic={"a": ft.CIR(mean="mu_a", variance="V_a", reversion="r")},
)


def main() -> None:
    """Search, and print the schedule."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reporter", choices=["single", "dual"], default="single")
    parser.add_argument("--target", choices=FREE, default="mu_a")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, help="for each chain, in place of 50 seconds")
    parser.add_argument("--sequential", action="store_true", help="use the paper's own procedure")
    parser.add_argument("--device")
    args = parser.parse_args()

    model, observe = (
        (ft.dual_reporter(GENE), ["P_1", "P_2"]) if args.reporter == "dual" else (GENE, ["P"])
    )
    lab = ft.Lab(300, observe, {"g": ft.Switch(switches=12)}, step=1, samples=10, cells=1)
    shared = {"free": FREE, "method": ft.SampleMoments(), "device": args.device}
    schedule = ft.search(
        model,
        lab,
        criterion=ft.Ds([args.target]),
        strategy=ft.Sequential() if args.sequential else ft.Annealing(),
        seconds=None if args.steps else 50,
        steps=args.steps,
        seed=args.seed,
        progress=True,
        **shared,
    )
    (experiment,) = schedule.experiments
    value = ft.Ds([args.target])(ft.fisher(model, experiment, log=False, **shared), FREE)
    print(schedule)
    print(
        json.dumps(
            {
                "switches": experiment.inputs["g"].times,
                "times": experiment.times,
                "value": float(value),
            }
        )
    )


if __name__ == "__main__":
    main()
