import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

from stkit import InputError, tl


def study(design, seed=0):
    """A slice for each (specimen, condition). Specimens vary; ill ones raise ten genes 8-fold in x."""
    rng = np.random.default_rng(seed)
    base, domain = rng.uniform(0.5, 4, 400), np.tile(["x", "y"], 30)
    own = {specimen: np.exp(rng.normal(0, 0.25, 400)) for specimen, _ in design}
    counts, obs = [], []
    for number, (specimen, condition) in enumerate(design):
        rates = np.tile(base * own[specimen] * rng.uniform(0.5, 2), (60, 1))
        rates[domain == "x", :10] *= 8 if condition == "ill" else 1
        counts.append(rng.poisson(rates))
        obs.append(
            pd.DataFrame(
                {"slice": str(number), "specimen": specimen, "condition": condition, "domain": domain}
            )
        )
    return AnnData(np.float32(np.vstack(counts)), obs=pd.concat(obs, ignore_index=True).rename(index=str))


UNPAIRED = list(zip("ABCDEF", ["control"] * 3 + ["ill"] * 3, strict=True))
PAIRED = [(specimen, condition) for specimen in "ABC" for condition in ("control", "ill")]


@pytest.mark.parametrize(
    ("design", "note"), [(UNPAIRED, ""), (UNPAIRED * 3, ""), (PAIRED, "Paired within specimens.")]
)
def test_finds_the_change_and_keeps_the_error_rate(design, note):
    table = tl.compare_conditions(study(design))
    changed = (table["group"] == "x") & (table["gene"].astype(int) < 10)
    assert (table["p_adjusted"][changed] < 0.01).all()
    assert table["log2_fold_change"][changed].mean() == pytest.approx(3, abs=0.3)
    assert 0.02 < (table["p_value"][~changed] < 0.05).mean() < 0.09
    assert set(table["n_condition"]) == set(table["n_reference"]) == {3}
    assert set(table["note"]) == {note}


@pytest.mark.parametrize(
    "design",
    [
        [("A", "control"), ("B", "ill")] * 4,
        PAIRED[:2] * 4,
        UNPAIRED[:4],
        [*PAIRED[:2], ("B", "ill"), ("C", "control")],
    ],
)
def test_more_slices_are_no_replicates(design, caplog):
    table = tl.compare_conditions(study(design))
    assert table["p_value"].isna().all()
    assert table["note"].str.startswith("Too few specimens").all()
    assert "Too few specimens" in caplog.text
    assert set(table.query("group == 'x'")["gene"][:10]) == set(map(str, range(10)))


def test_reference_sets_the_sign_and_a_missing_domain_is_named():
    adata = study(UNPAIRED)
    adata = adata[(adata.obs["domain"] == "x") | (adata.obs["condition"] == "ill")]
    table = tl.compare_conditions(adata, reference="ill")
    assert table["log2_fold_change"].iloc[0] < -2
    assert table.query("group == 'y'")["note"].item().startswith("Not compared")


def test_bad_conditions():
    with pytest.raises(InputError, match="fewer than two conditions"):
        tl.compare_conditions(study(UNPAIRED[:3]))
    with pytest.raises(InputError, match="Did you mean 'control'"):
        tl.compare_conditions(study(UNPAIRED), reference="contrl")
