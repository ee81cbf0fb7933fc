"""Scores across methods and datasets."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import panel as pn

from stkit import pl
from stkit.errors import InputError

from .view import View, figure, following, table, words


class Benchmarks(View):
    """`scores` is `pl.read_scores` of every served dataset."""

    def __init__(
        self, results: pl.Results, link: Mapping[str, str] | None = None, *, scores: pd.DataFrame
    ) -> None:
        order = {name: place for place, name in enumerate(pl.GLOSSARY)}  # the most telling scores first
        self.scores = scores.sort_values("metric", key=lambda names: names.map(order), kind="stable")
        super().__init__(results, link)

    def build(self) -> list[Any]:
        if self.scores.empty:
            raise InputError("No scores: no served folder has any in its metrics.csv.")
        by_step, own = self.scores.groupby("step", sort=False), self.scores["dataset"] == self.results.name
        steps = by_step["method"].nunique().sort_values(ascending=False, kind="stable")
        first = next(iter(steps.index[steps.index.isin(self.scores["step"][own])]), None)
        step, self.several = (
            self.select("step", "Step", list(steps.index), first),
            self.scores["dataset"].nunique() > 1,
        )
        metrics = by_step["metric"].agg(lambda names: list(names.unique()))
        metric = self.select("metric", "Score across datasets", metrics[step.value], width=220)
        metric.visible = self.several
        pn.bind(
            lambda name: metric.param.update(options=metrics[name], value=metrics[name][0]), step, watch=True
        )
        return [pn.Row(step, metric), following(self.draw, step, metric)]

    def draw(self, step: str, metric: str) -> pn.Column:
        scores = self.scores[self.scores["step"] == step]
        own, across = scores[scores["dataset"] == self.results.name], scores[scores["metric"] == metric]
        names = "method" if own["method"].nunique() > 1 or own["subject"].nunique() > 20 else "subject"
        parts: list[Any] = [
            words(self.results.name, "heading"),
            words("This dataset has no such scores.", "note"),
        ]
        if len(own):
            parts[1] = figure(
                pl.bars(own.assign(metric=own["metric"].str.replace("_", " ")), names, "value", by="metric")
            )
        if self.several and len(across):
            parts.append(words(f"{metric.replace('_', ' ')} in each dataset", "heading"))
            parts.append(figure(pl.bars(across, "method", "value", by="dataset", shared=True)))
        wide = scores.pivot_table("value", ["dataset", "subject", "method"], "metric", sort=False)
        meaning = words(f"Bars are means over slices or pairs. {pl.explain(wide.columns)}")
        return pn.Column(*parts, meaning, table(wide.reset_index(), "scores"))
