"""What each score, column and method in a table means. Reports and dashboards take their wording from here."""

from collections.abc import Iterable

GLOSSARY = {
    "plan_accuracy": "the share of matches that join spots with the same label",
    "overlap": "the share of the first slice that was matched",
    "neighbour_agreement": "how often the nearest spot of the moved slice has the same label",
    "coverage": "the share of spots that have such a neighbour",
    "ceiling": "the best plan accuracy that the labels allow when every spot must be matched",
    "evidence": "how far the fit's agreement exceeds what unrelated tissue gives by chance",
    "error": "the mean squared error on held-out counts, a random half that the method never saw",
    "relative": "that error as a share of the error without denoising; lower is better",
    "coherence": "how much more often neighbours share a group than by chance, as a z-score",
    "kappa": "agreement between neighbours, from 0 (chance) to 1, whatever the number of spots",
    "center": "the centre's correlation with held-out counts, a random half of its template's",
    "template_alone": "the correlation of the template's other half with those counts",
    "ARI": "the adjusted Rand index of groups against labels, from 0 (chance) to 1 (identical)",
    "NMI": "the information that groups and labels share, from 0 to 1",
    "batch_entropy": "how well slices mix among neighbours",
    "bASW": "how well slices overlap within each label",
    "bLISI": "how many slices a neighbourhood holds",
    "graph_connectivity": "whether each label stays in one piece",
    "cASW": "how far apart labels lie",
    "cLISI": "how pure neighbourhoods are in labels",
    "auc": "the chance that a spot in the group has more of the gene than a spot outside; 0.5 is no difference",
    "log2_fold_change": "1 is twice as much, and −1 is half",
    "p_adjusted": "the false discovery rate at which this row would count as a finding",
    "n_domains": "how many domains were found",
    "pieces": "separate pieces of tissue on the slide",
    "as given": "each spot is matched to the nearest, and nothing is moved",
    "α = 0": "stkit's solver, matching every spot by expression alone",
    "α = 1": "stkit's solver, matching every spot by geometry alone",
    "PASTE": "stkit's own solver with PASTE's settings (α = 0.1, no warp), not the PASTE package",
    "PCA": "principal components, with nothing done to join the slices",
    "Harmony": "principal components, corrected between slices by harmonypy",
    "Neighbour-averaged PCA": "principal components, centred in each slice and averaged over neighbouring spots",
}


def explain(names: Iterable[str]) -> str:
    """What these scores, columns or methods mean. Names that need no explanation are passed over."""
    known = [name for name in dict.fromkeys(names) if name in GLOSSARY]
    return " ".join(f"{name.replace('_', ' ')}: {GLOSSARY[name]}." for name in known)
