"""The gene with a fluctuating rate, of Ruess et al. (2013)."""

import fsptorch as ft

FREE = ["mu_a", "V_a", "c", "r"]
GENE = ft.Model(
    [" -> M; a * g", "M -> ; b * M", "M -> M + P; c * M", "P -> ; d * P"],
    {"mu_a": 0.5, "V_a": 0.1, "c": 0.5, "r": 0.005, "b": 0.03, "d": 0.04},
    inputs={"g": 1},
    extrinsic={"a": ft.CIR(mean="mu_a", variance="V_a", reversion="r")},
)
DUAL = ft.dual_reporter(GENE)


def information(times, switches=(), dual=False, method=None, **options):
    """The gene is on at 0, and flips at each switch."""
    steps = ft.Steps([(time, i % 2) for i, time in enumerate(switches)])
    experiment = ft.Experiment(times, 1, ["P_1", "P_2"] if dual else ["P"], {"g": steps})
    model, method = DUAL if dual else GENE, method or ft.SampleMoments()
    return ft.fisher(model, experiment, free=FREE, log=False, method=method, **options)
