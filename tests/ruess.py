"""The gene with a fluctuating rate, of Ruess et al. (2013)."""

import fsptorch as ft
from experiments.switching import FREE, GENE

DUAL = ft.dual_reporter(GENE)


def information(times, switches=(), dual=False, method=None, **options):
    """The gene is on at 0, and flips at each switch."""
    steps = ft.Steps([(time, i % 2) for i, time in enumerate(switches)])
    experiment = ft.Experiment(times, 1, ["P_1", "P_2"] if dual else ["P"], {"g": steps})
    model, method = DUAL if dual else GENE, method or ft.SampleMoments()
    return ft.fisher(model, experiment, free=FREE, log=False, method=method, **options)
