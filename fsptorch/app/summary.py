"""The answer in words and short tables, which the terminal and the report both show."""

import math
from collections.abc import Collection, Mapping

from fsptorch.app.report import Passage
from fsptorch.app.result import Result
from fsptorch.app.signals import in_words
from fsptorch.app.study import Study
from fsptorch.design.choice import Choice, Prospect
from fsptorch.protocol.experiment import Experiment

_MEANINGS = {
    "D": "D is the determinant of the Fisher information on all the parameters",
    "Ds": "Ds is the determinant of the information on those of interest",
    "E": "E is the information on the worst-known combination of parameters",
    "A": "A is minus the sum of the parameters' variances",
}


def summarise(result: Result) -> list[Passage]:
    """The recommendation first, then its grounds."""
    ranking = result.ranking
    closing = outlook(result.study, result.answer, ranking.theta, ranking.failed)
    passages = [_recommendation(result), _best(result), _sets(result), *closing]
    return [passage for passage in passages if passage.table or passage.notes]


def outlook(
    study: Study, answer: Prospect, varied: Collection[str], failed: Mapping[int, str]
) -> list[Passage]:
    """What will be known afterwards, and what will not."""
    passages = [_ranges(study, answer, varied)]
    if answer.unlearnable:
        advice = (
            "Faint information on these can sway the ranking. Leave a parameter of each out of "
            "`free`, or set `add_prior = true`."
        )
        passages.append(Passage("What cannot be learned", notes=[*answer.unlearnable, advice]))
    if failed:
        heading = f"Left out: {len(failed)} prior sample(s) that could not be solved"
        passages.append(Passage(heading, notes=list(failed.values())[:3]))
    return passages


def _recommendation(result: Result) -> Passage:
    answer, unit = result.answer, result.study.model.time_unit
    notes = [
        protocol_in_words(experiment, unit) for experiment in dict.fromkeys(answer.experiments)
    ]
    if days := [
        s["replicates"] for s in answer.settings if result.study.replicates and "replicates" in s
    ]:
        listed = " and ".join(map(str, days))
        notes.append(f"Those are the cells of one replicate. Run {listed}, on separate days.")
    count = len(answer.indices)
    typical = f"{count} designs picked at random" if count > 1 else "the median design"
    if math.isfinite(answer.gain) and len(result.ranking.space) > 1:
        notes.append(f"That gives {answer.gain:.3g} times the information of {typical}.")
    elif math.isinf(answer.gain) and not answer.unlearnable:
        notes.append(f"That informs a combination of parameters which {typical} would not.")
    return Passage(f"{result.study.title}: run {answer}", notes=notes)


def protocol_in_words(experiment: Experiment, unit: str | None) -> str:
    """What to do."""

    def when(*times: float) -> str:
        return f"t = {', '.join(f'{time:.6g}' for time in times)} {unit or ''}".rstrip()

    cells = experiment.cells if len(set(experiment.cells)) > 1 else experiment.cells[:1]
    sentences = [in_words(name, s, when) for name, s in experiment.inputs.items() if s.times]
    sentences.append(
        f"Count {' and '.join(experiment.observe)} in {', '.join(f'{n:.6g}' for n in cells)} "
        f"cells at {'each of ' * (len(cells) < len(experiment.times))}{when(*experiment.times)}"
    )
    return ". ".join(sentences) + "."


def _best(result: Result) -> Passage:
    if not result.top:
        return Passage("Best single experiments", notes=["None is enough by itself."])
    ranking, first = result.ranking, result.top[0]
    samples = len(ranking.merits)
    rows = [[str(choice)[1:-1], _score(choice), _gain(choice)] for choice in result.top]
    table = [["design", first.label, "gain"], *rows]
    if samples > 1:
        table[0].append("beats the first in")
        for row, choice in zip(rows, result.top, strict=True):
            wins = ranking.wins(choice.indices[0], first.indices[0])
            row.append("" if choice is first else f"{wins} of {samples} samples")
        notes = [
            f"Averaged over {samples:,} prior samples of {', '.join(ranking.theta)}.",
            "± is the Monte Carlo error. Designs share the samples, so their order is surer.",
        ]
    else:
        notes = [f"At {'one prior sample' if ranking.theta else 'the model’s values'}."]
    notes.append(f"{_MEANINGS[type(ranking.criterion).__name__]}; larger is better.")
    notes.append("The gain is how many times the cells the median design would need to match it.")
    if first.blind:
        notes.append(f"The score leaves out {first.blind} direction(s) that no one design informs.")
    return Passage(f"Best single experiments of {len(ranking.space):,}", table, notes)


def _sets(result: Result) -> Passage:
    rows = [[way, str(choice), _score(choice)] for way, choice in result.sets.items()]
    notes = [
        f"The {way} score leaves out {choice.blind} direction(s) that its designs do not inform."
        for way, choice in result.sets.items()
        if choice.blind
    ]
    if rows and not result.answer.proven:
        notes.append("No single swap improves the simultaneous set, but not every set was tried.")
    table = [["choice", "designs", result.answer.label], *rows] if rows else []
    return Passage(f"Best {len(result.answer.indices)} experiments", table, notes)


def _ranges(study: Study, answer: Prospect, varied: Collection[str]) -> Passage:
    table = [["parameter", "before", "(90th pct.)", "after", "(90th pct.)"]]
    for name in answer.knowledge.free:
        folds = answer.before[name], answer.after[name]
        table.append([name, *(_fold(v) for f in folds for v in (f.median, f.percentile_90))])
    notes = [
        "×2 means from half to twice the value. Median, and 90th percentile, over the prior.",
        "This is cell sampling error, if the model is right. Both count the prior's information.",
    ]
    if study.prior.learned:
        notes.append("The prior is the posterior of a fit, so its data are counted there, once.")
    if study.replicates:
        notes.append(f"They allow for {', '.join(study.replicates.spread)} to vary between days.")
    if earlier := study.earlier:
        cells = sum(sum(experiment.cells) for experiment in earlier)
        notes.append(
            f"Both also count {len(earlier)} earlier experiment(s), of {cells:,.0f} cells."
        )
    if fixed := [name for name in varied if name not in answer.knowledge.free]:
        notes.append(
            f"{', '.join(fixed)}: uncertain in the prior but not free, so taken as known when the "
            'data are fitted. If not, make it free, and use criterion "Ds" with `interest`.'
        )
    return Passage("Expected 95% range of each parameter, as a fold change", table, notes)


def _score(choice: Choice) -> str:
    return f"{choice.score:.5g}" + f" ± {choice.error:.2g}" * math.isfinite(choice.error)


def _gain(choice: Choice) -> str:
    return f"{choice.gain:.3g}" if math.isfinite(choice.gain) else "–"


def _fold(fold: float) -> str:
    if math.isnan(fold):
        return "not positive"
    if fold > 1e6:
        return "unknown"
    if fold >= 2:
        return f"×{fold:#.3g}" if fold < 99.9 else f"×{fold:,.0f}"
    return f"×{fold:.{1 - math.floor(math.log10(max(fold - 1, 1e-6)))}f}"  # Two digits of excess.
