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
        self.scores = scores
        super().__init__(results, link)

    def build(self) -> list[Any]:
        if self.scores.empty:
            raise InputError("No scores: no served folder has any in its metrics.csv.")
        steps = (
            self.scores.groupby("step", sort=False)["method"]
            .nunique()
            .sort_values(ascending=False, kind="stable")
        )
        step = self.select("step", "Step", list(steps.index), width=220)
        metrics = lambda name: list(self.scores.loc[self.scores["step"] == name, "metric"].unique())  # noqa: E731
        metric = self.select("metric", "Score across datasets", metrics(step.value), width=220)
        step.param.watch(
            lambda event: metric.param.update(options=metrics(event.new), value=metrics(event.new)[0]),
            "value",
            precedence=0,
        )
        metric.visible = self.scores["dataset"].nunique() > 1
        return [pn.Row(step, metric), following(self.draw, step, metric)]

    def draw(self, step: str, metric: str) -> pn.Column:
        scores = self.scores[self.scores["step"] == step]
        own, across = scores[scores["dataset"] == self.results.name], scores[scores["metric"] == metric]
        parts = [words(self.results.name, "heading")]
        named = own.assign(metric=own["metric"].str.replace("_", " "))
        parts.append(
            figure(pl.bars(named, "method", "value", by="metric"))
            if len(own)
            else words("This dataset has no scores for this step.", "note")
        )
        if self.scores["dataset"].nunique() > 1 and len(across):
            parts += [
                words(f"{metric.replace('_', ' ')} in each dataset", "heading"),
                figure(pl.bars(across, "method", "value", by="dataset")),
            ]
        wide = scores.pivot_table(
            "value", ["dataset", "subject", "method"], "metric", sort=False
        ).reset_index()
        return pn.Column(
            *parts,
            words(f"Bars are means over slices or pairs. {pl.explain(scores['metric'].unique())}"),
            table(wide, "scores"),
        )
