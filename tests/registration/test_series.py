"""Voting and the fit of a series, on made-up links with known truth."""

from types import SimpleNamespace

import numpy as np

from stkit.registration import series
from stkit.registration.transform import Transform, rotation

XY = np.random.default_rng(0).uniform(-10, 10, (200, 2))
POSES = [Transform.similarity(rotation(k, mirror=k == 2), np.array([k, 0.0])) for k in range(5)]
WRONG = Transform.similarity(rotation(2))


def placed(faults):
    """Five copies of one section. `faults` gives some links a verdict and an error."""

    def link(i, j):
        verdict, error = faults.get((i, j), ("good", Transform.similarity()))
        transform = POSES[i] @ error @ POSES[j].inverse()
        return SimpleNamespace(verdict=verdict, transform=transform, lead=1.0, correlation=0.8)

    result = series.place(
        [pose.apply(XY) for pose in POSES],
        set(),
        lambda wanted: [link(*ends) for ends in wanted],
        lambda starts: [link(*ends) for ends in starts],
    )
    errors = [
        np.abs((move @ pose).apply(XY) - XY).max()
        for move, pose in zip(result.transforms, POSES, strict=True)
    ]
    return result, np.array(errors)


def test_links_across_outvote_one_wrong_consecutive_link():
    weak = "doubtful", Transform.similarity()
    result, errors = placed(
        {(1, 2): ("doubtful", WRONG), (0, 2): weak, (1, 3): ("good", Transform.similarity())}
    )
    assert errors.max() < 1e-6
    assert (1, 2) not in result.used


def test_refusals_outvote_one_doubtful_link():
    refused = "no match", WRONG
    result, errors = placed({(0, 1): ("doubtful", WRONG), (1, 2): refused, (1, 3): refused})
    assert result.roots == [0, 1, 0, 0, 0]
    assert np.delete(errors, 1).max() < 1e-6


def test_a_link_to_a_key_section_takes_back_part_of_a_drift():
    drift = "good", Transform.similarity(None, np.array([0.2, 0]))
    errors = placed(dict.fromkeys([(0, 1), (1, 2), (2, 3), (3, 4)], drift))[1]
    assert errors[4] < 0.8 * 4 * 0.2
