"""Scores across methods and datasets."""

from typing import Any

import pandas as pd
import panel as pn

from stkit import pl
from stkit.errors import InputError

from .parts import Table, following, words
from .view import View


def like_for_like(scores: pd.DataFrame) -> pd.DataFrame:
    """The scores of those slices or pairs on which every method that has that score was tried."""
    score = ["dataset", "step", "metric"]
    methods = scores.groupby(score)["method"].transform("nunique")
    return scores[scores.groupby([*score, "subject"])["method"].transform("nunique") == methods]


class Benchmarks(View):
    def build(self) -> list[Any]:
        order = {name: place for place, name in enumerate(pl.GLOSSARY)}  # the most telling scores first
        scores = self.visit.catalog.scores()
        self.scores = scores = scores.sort_values("metric", key=lambda names: names.map(order), kind="stable")
        if scores.empty:
            raise InputError("No scores: no served folder has any in its metrics.csv.")
        by_step, own = scores.groupby("step", sort=False), scores["dataset"] == self.results.name
        steps = by_step["method"].nunique().sort_values(ascending=False, kind="stable")
        first = next(iter(steps.index[steps.index.isin(scores["step"][own])]), None)
        step = self.select("step", "Step", list(steps.index), first)
        metrics = {name: list(names.unique()) for name, names in by_step["metric"]}
        metric = self.select("metric", "Score across datasets", metrics[step.value], width=220)
        metric.visible = scores["dataset"].nunique() > 1
        self.watch(
            lambda: metric.param.update(options=metrics[step.value], value=metrics[step.value][0]), "step"
        )
        charts = [following(self.own, step), *[following(self.across, step, metric)] * metric.visible]
        return [pn.Row(step, metric), *charts, following(self.listing, step)]

    def own(self, step: str) -> pn.Column:
        scores = self.scores[(self.scores["step"] == step) & (self.scores["dataset"] == self.results.name)]
        shown = like_for_like(scores)
        if shown.empty:
            raise InputError(f"{self.results.name} has no such scores that all its methods share.")
        methods = shown["method"].nunique() > 1 or shown["subject"].nunique() > 20
        shown = shown.assign(metric=shown["metric"].str.replace("_", " "))
        bars = pl.bars(shown, "method" if methods else "subject", "value", by="metric")
        meaning = "Bars are means over the slices or pairs on which every method was scored. "
        caption = words(meaning * methods + pl.explain(scores["method"].unique()))
        return pn.Column(words(self.results.name, "heading"), self.figure("Scores", bars), caption)

    def across(self, step: str, metric: str) -> pn.Column:
        scores = like_for_like(self.scores[(self.scores["step"] == step) & (self.scores["metric"] == metric)])
        if scores.empty:
            raise InputError("No dataset has this score for all its methods.")
        bars = self.figure("Across datasets", pl.bars(scores, "method", "value", by="dataset", shared=True))
        return pn.Column(words(f"{metric.replace('_', ' ')} in each dataset", "heading"), bars)

    def listing(self, step: str) -> Table:
        scores = self.scores[self.scores["step"] == step]
        wide = scores.pivot_table("value", ["dataset", "subject", "method"], "metric", sort=False)
        return Table(wide.reset_index(), "scores")
