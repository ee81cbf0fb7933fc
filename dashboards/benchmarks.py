"""Scores across methods and datasets."""

from typing import Any

import pandas as pd
import panel as pn

from stkit import pl
from stkit.errors import InputError

from .parts import Table, Text
from .view import View


def like_for_like(scores: pd.DataFrame) -> pd.DataFrame:
    """The scores of those slices or pairs on which every method that has that score was tried."""
    score = ["dataset", "step", "metric"]
    methods = scores.groupby(score)["method"].transform("nunique")
    return scores[scores.groupby([*score, "subject"])["method"].transform("nunique") == methods]


class Benchmarks(View):
    def build(self) -> list[Any]:
        order = {name: place for place, name in enumerate(pl.GLOSSARY)}  # the most telling scores first
        scores = self.catalog.scores().sort_values(
            "metric", key=lambda names: names.map(order), kind="stable"
        )
        if scores.empty:
            raise InputError("No scores: no served folder has any in its metrics.csv.")
        self.by_step = scores.groupby("step", sort=False)
        steps = self.by_step["method"].nunique().sort_values(ascending=False, kind="stable").index
        own = set(scores["step"][scores["dataset"] == self.results.name])
        step = self.select("step", "Step", list(steps), next(filter(own.__contains__, steps), None))
        metric = self.select("metric", "Score across datasets", self.metrics, follows="step", width=220)
        metric.visible = several = scores["dataset"].nunique() > 1
        self.caption, self.heading, self.table = Text(), Text(kind="heading"), Table("scores")
        self.follow(self.list_scores, "step")
        charts = [Text(self.results.name, "heading"), self.figure("Scores", self.own, "step"), self.caption]
        if several:
            charts += [self.heading, self.figure("Across datasets", self.across, "step", "metric")]
        return [pn.Row(step, metric), *charts, self.table]

    @property
    def scores(self) -> pd.DataFrame:
        return self.by_step.get_group(self["step"])

    def metrics(self) -> list[str]:
        return list(self.scores["metric"].unique())

    def own(self) -> Any:
        shown = like_for_like(self.scores[self.scores["dataset"] == self.results.name])
        by_method = shown["method"].nunique() > 1 or shown["subject"].nunique() > 20
        meaning = "Bars are means over the slices or pairs on which every method was scored. "
        self.caption.say(meaning * by_method + pl.explain(shown["method"].unique()))
        if shown.empty:
            raise InputError(f"{self.results.name} has no such scores that all its methods share.")
        shown = shown.assign(metric=shown["metric"].str.replace("_", " "))
        return pl.bars(shown, "method" if by_method else "subject", "value", by="metric")

    def across(self) -> Any:
        self.heading.say(f"{self['metric'].replace('_', ' ')} in each dataset")
        shown = like_for_like(self.scores[self.scores["metric"] == self["metric"]])
        if shown.empty:
            raise InputError("No dataset has this score for all its methods.")
        return pl.bars(shown, "method", "value", by="dataset", shared=True)

    def list_scores(self) -> None:
        wide = self.scores.pivot_table("value", ["dataset", "subject", "method"], "metric", sort=False)
        self.table.fill(wide.reset_index())
