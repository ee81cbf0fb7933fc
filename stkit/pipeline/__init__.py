"""Runs from files to a report: the steps in order, resumable, alone or on a cluster."""

from stkit.pipeline._cohort import run_cohort
from stkit.pipeline._options import STEPS, Options
from stkit.pipeline._reports import rebuild_report
from stkit.pipeline._run import demo, run

__all__ = ["STEPS", "Options", "demo", "rebuild_report", "run", "run_cohort"]
