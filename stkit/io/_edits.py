"""People's edits of a run: a log in `edits.json`, beside the results, that no run overwrites.

An edit gives names to pieces of tissue, or adds a landmark. It refers to no domain's number and no row, so it means
the same after a rerun. docs/dashboards.md describes the file.
"""

import json
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from stkit import _access, keys
from stkit.errors import InputError
from stkit.io._atomic import atomic
from stkit.io._text import PathLike

EDITS_VERSION = 1
Entry = dict[str, Any]
_MOSTLY = 0.75  # a domain with this share under one name takes that name whole


def apply_edits(adata: AnnData, folder: PathLike) -> None:
    """Write `obs["domain_edited"]`: the domains after the edits that people made in the run's `folder`.

    `obs["domain"]` stays as it is. The new column is there only if a current edit names any tissue.
    `uns["stkit"]["edits"]` lists every edit with `who`, `when`, `kind`, `what` and a `status`: "current",
    "undone", or "other inputs" if none of the slices that it was made on is in `adata`.
    """
    Edits(adata, folder).store()


def read_landmarks(adata: AnnData, folder: PathLike) -> dict[tuple[str, str], tuple[np.ndarray, np.ndarray]]:
    """The current landmarks in a run's `folder` for `tl.align`: those of consecutive slices with two or more."""
    edits = Edits(adata, folder)
    found = {link: edits.landmarks(*link) for link in _access.consecutive(adata)}
    return {link: (a, b) for link, (a, b) in found.items() if len(a) > 1 and np.ptp([a, b], 1).any(1).all()}


class Edits:
    """The edits in a run's `folder`, as they apply to `adata`. Only `store` changes `adata`.

    Attributes
    ----------
    labels
        Each spot's group after the edits.
    marked, drawn
        Whether a person gave the spot its name, and whether it ever lay in a lasso.
    edited
        Whether any current edit names tissue.
    """

    FILE = "edits.json"

    def __init__(self, adata: AnnData, folder: PathLike) -> None:
        self.adata, self.path = adata, Path(folder, self.FILE)
        self.entries: list[Entry] = []
        self._rows = _access.slice_rows(adata)
        self._identities: dict[str, dict[str, str]] = {}
        self._curves: dict[tuple[Any, ...], tuple[np.ndarray, np.ndarray]] = {}
        if not self.refresh():
            self._replay()

    def refresh(self) -> bool:
        """Take in what others have saved. Returns whether there was anything new."""
        entries = _read(self.path)
        if changed := entries != self.entries:
            self.entries = entries
            self._replay()
        return changed

    def store(self) -> None:
        """Write the edits into `adata`, as `apply_edits` describes."""
        adata = self.adata
        if adata.uns.get(keys.UNS, {}).pop("edits", None) is not None and keys.EDITED in adata.obs:
            del adata.obs[keys.EDITED]
            adata.uns.pop(f"{keys.EDITED}_colors", None)
        if self.entries:
            _access.record(adata)["edits"] = self.history()
        if self.edited:
            adata.obs[keys.EDITED] = self.labels

    def label(self, kind: str, labels: pd.Categorical, *, who: str, what: str, seen: Any = None) -> None:
        """Save an edit that gives each spot with a value in `labels` that name.

        `kind` is "name", "merge", "split", "lasso", "spread", or "cut" for domains that take the place of the
        run's own, under all names. It is refused if those spots are no longer as in `seen`, the `labels` that the
        editor looked at.
        """
        seen, touched, pieces = self.labels if seen is None else seen, labels.codes >= 0, []
        for name, rows in self._rows.items():
            if touched[rows].any():
                xy = np.asarray(self.adata.obsm[keys.SPATIAL])[rows, :2]
                square = [*xy.min(axis=0).tolist(), float(np.ptp(xy, axis=0).max()) or 1.0]
                ordered, places = self._curve(name, square)
                runs = _encode(places, labels.codes[ordered])
                pieces.append(self._identity(name) | {"square": square, "runs": runs})
        if not pieces:
            raise InputError("No spot was chosen, so there is nothing to save.")
        with self._saving() as entries:
            if self.labels is not seen and (_text(self.labels[touched]) != _text(seen[touched])).any():
                raise InputError(
                    "Someone has just edited that tissue. Look at it as it is now, and try again."
                )
            names = list(map(str, labels.categories))
            entries.append(_stamp(who) | {"kind": kind, "what": what, "names": names, "slices": pieces})

    def add_landmark(self, places: dict[str, Any], *, who: str) -> None:
        """Save one place, given by its x and y in each of two slices, in their own coordinates."""
        ends = [self._identity(name) | {"at": [float(x), float(y)]} for name, (x, y) in places.items()]
        what = f"Landmark on {' and '.join(places)}"
        with self._saving() as entries:
            entries.append(_stamp(who) | {"kind": "landmark", "what": what, "slices": ends})

    def undo(self, *, who: str, pair: tuple[str, str] | None = None) -> str:
        """Undo this person's last edit of names, or last landmark on `pair`, and say which. It stays in the file."""
        with self._saving() as entries:
            for number, entry in reversed(list(enumerate(entries))):
                slices, landmark = set(self._pieces(entry)), entry["kind"] == "landmark"
                meant = landmark and slices == set(pair) if pair else not landmark
                if entry["who"] == who and slices and meant:
                    entries[number] = entry | {"undone": _stamp(who)}
                    return entry["what"]
            raise InputError(f"{who} has nothing to undo here.")

    def landmarks(self, a: str, b: str) -> tuple[np.ndarray, np.ndarray]:
        """The current landmarks between two slices, as k × 2 positions in each."""
        marks = [self._pieces(entry) for entry in self.entries if entry["kind"] == "landmark"]
        places = [[mark[a]["at"], mark[b]["at"]] for mark in marks if set(mark) == {a, b}]
        in_a, in_b = np.reshape(places, (-1, 2, 2)).swapaxes(0, 1)
        return in_a, in_b

    def history(self) -> pd.DataFrame:
        """Every edit in order: `when`, `who`, `kind`, `what` and `status`."""
        table = pd.DataFrame(self.entries, columns=["when", "who", "kind", "what"])
        status = [
            "undone" if "undone" in entry else "current" if self._pieces(entry) else "other inputs"
            for entry in self.entries
        ]
        return table.assign(status=status)

    @contextmanager
    def _saving(self) -> Iterator[list[Entry]]:
        """The newest entries, to change while nobody else can."""
        from filelock import FileLock

        try:
            lock = FileLock(self.path.with_name(".edits.lock"), timeout=30).acquire()
        except OSError as error:
            raise InputError(f"Cannot lock {self.path}, so the edit was not saved: {error}") from error
        with lock:
            self.refresh()
            yield (entries := list(self.entries))
            lines = ",\n".join(json.dumps(entry, ensure_ascii=False) for entry in entries)
            with atomic(self.path) as temporary:
                temporary.write_text(
                    f'{{"format_version": {EDITS_VERSION}, "edits": [\n{lines}\n]}}\n', "utf-8"
                )
        self.refresh()

    def _identity(self, name: str) -> dict[str, str]:
        """The hash of a slice's input file, and one of its spots that outlasts saving that file again."""
        if name not in self._identities:
            inputs = self.adata.uns.get(keys.UNS, {}).get("inputs", {"slice": [], "sha256": []})
            file = dict(zip(inputs["slice"], inputs["sha256"], strict=True)).get(name, "")
            rows, starts = self._rows[name], getattr(self.adata.X, "indptr", ())
            spots = pd.DataFrame(np.asarray(self.adata.obsm[keys.SPATIAL], float)[rows, :2])
            has_counts = len(starts) == self.adata.n_obs + 1
            spots["genes"] = np.diff(starts)[rows].astype(float) if has_counts else 0.0
            digest = pd.util.hash_pandas_object(spots, index=False).to_numpy().sum()
            self._identities[name] = {"slice": name, "sha256": str(file), "spots": f"{digest:016x}"}
        return self._identities[name]

    def _pieces(self, entry: Entry) -> dict[str, Entry]:
        """An entry's parts that are current, by the name that their slice has now."""
        found = {}
        for piece in () if "undone" in entry else entry["slices"]:
            for name in sorted(self._rows, key=piece["slice"].__ne__):  # its old name first
                own = self._identity(name)
                same_file = own["sha256"] and (name, own["sha256"]) == (piece["slice"], piece["sha256"])
                if same_file or own["spots"] == piece["spots"]:
                    found[name] = piece
                    break
        return found if entry["kind"] != "landmark" or len(found) == 2 else {}

    def _curve(self, name: str, square: list[float]) -> tuple[np.ndarray, np.ndarray]:
        """A slice's rows in the order of a Z-order curve through `square`, and their places along it."""
        if (key := (name, *square)) not in self._curves:
            rows = self._rows[name]
            places = _z_order(
                (np.asarray(self.adata.obsm[keys.SPATIAL], float)[rows, :2] - square[:2]) / square[2]
            )
            order = np.argsort(places)
            self._curves[key] = rows[order], places[order]
        return self._curves[key]

    def _replay(self) -> None:
        """Paint the current edits over the domains: cuts first, and then names, each in the order of saving."""
        count = self.adata.n_obs
        domains = pd.Categorical(self.adata.obs.get(keys.DOMAIN, np.full(count, np.nan)))
        numbers = {str(name): number for number, name in enumerate(domains.categories)}
        base, names, self.drawn = domains.codes.astype(np.int32), np.full(count, -1), np.zeros(count, bool)
        visited, self.marked, self.edited = np.zeros(count, bool), np.zeros(count, bool), False
        for entry in self.entries:
            if entry["kind"] == "landmark" or not (pieces := self._pieces(entry)):
                continue
            self.edited = True
            codes = np.array([numbers.setdefault(name, len(numbers)) for name in entry["names"]])
            painted = np.full(count, -1)
            for name, piece in pieces.items():
                ordered, places = self._curve(name, piece["square"])
                painted[ordered] = np.append(codes, -1)[_decode(places, piece["runs"])]
                visited[ordered] = True
            if entry["kind"] == "cut":  # slices that were added since follow their domains
                base = _completed(painted, domains.codes.astype(int), painted >= 0, 0)
            else:
                names = np.where(painted >= 0, painted, names)
                self.drawn |= (painted >= 0) & (entry["kind"] == "lasso")
                self.marked[painted >= 0] = entry["kind"] in ("name", "merge", "lasso")
        # After a rerun, a name also takes its domain's new fringes and new slices.
        names = _completed(names, base, visited & ~self.drawn, _MOSTLY)
        codes = np.where(names >= 0, names, base)
        labels = pd.Categorical.from_codes(codes, list(numbers))
        used = np.flatnonzero(np.bincount(codes + 1)[1:])
        self.labels = labels.set_categories(labels.categories[used])


def _completed(codes: np.ndarray, groups: np.ndarray, voters: np.ndarray, share: float) -> np.ndarray:
    """Fill in each missing code (−1) with its group's commonest, if over `share` of its `voters` have that."""
    votes = np.zeros((groups.max() + 2, codes.max() + 2), int)  # the last row and column stand for −1
    np.add.at(votes, (groups[voters], codes[voters]), 1)
    best = votes.argmax(axis=1)
    wins = (votes.max(axis=1) > share * votes.sum(axis=1)) & (best < votes.shape[1] - 1)
    wins[-1] = False
    return np.where(codes >= 0, codes, np.where(wins, best, -1)[groups])


def _z_order(xy: np.ndarray) -> np.ndarray:
    """Morton codes of positions in the unit square, with 16 bits for each axis."""
    cells = np.arange(2**16, dtype=np.int64)
    spaced = sum((cells >> bit & 1) << 2 * bit for bit in range(16))
    x, y = np.asarray(spaced)[(xy * 2**16).clip(0, 2**16 - 1).astype(int)].T
    return x | y << 1


def _encode(places: np.ndarray, codes: np.ndarray) -> str:
    """Run-length code of values along the curve. A run starts with the largest quadtree cell that it can."""
    changes = np.flatnonzero(np.diff(codes)) + 1
    bits = (np.frexp(places[changes] ^ places[changes - 1])[1] - 1).clip(0)
    starts = np.r_[0, places[changes] >> bits << bits]
    runs = np.array([np.diff(starts, prepend=0), codes[np.r_[0, changes]].astype(int) + 1], "<u4")
    return b64encode(zlib.compress(runs.tobytes())).decode()


def _runs(text: str) -> tuple[np.ndarray, np.ndarray]:
    """Where each run starts, and its value."""
    steps, values = np.frombuffer(zlib.decompress(b64decode(text)), "<u4").astype(int).reshape(2, -1)
    return steps.cumsum(), values - 1


def _decode(places: np.ndarray, text: str) -> np.ndarray:
    starts, values = _runs(text)
    return np.repeat(values, np.diff(np.searchsorted(places, starts), append=len(places)))


def _text(labels: pd.Categorical) -> np.ndarray:
    return np.append(labels.categories.to_numpy(object), "")[labels.codes]


def _stamp(who: str) -> Entry:
    return {"when": datetime.now(UTC).isoformat(timespec="seconds"), "who": who}


def _read(path: Path) -> list[Entry]:
    """The entries of an edits file. One that cannot be read is an error, so it is never written over."""
    try:
        stored = json.loads(path.read_bytes())
        if (version := stored["format_version"]) <= EDITS_VERSION:
            for entry in stored["edits"]:
                _check(entry)
            return stored["edits"]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, LookupError, TypeError, zlib.error) as error:
        raise InputError(
            f"Cannot read the edits in {path} ({error!r}). Mend the file, or move it away."
        ) from error
    raise InputError(f"{path} has format version {version}, newer than this stkit reads. Upgrade stkit.")


def _check(entry: Entry) -> None:
    """Fail on an entry that lacks a field, or whose runs do not fit its names."""
    itemgetter("when", "who", "what")(entry)
    for piece in entry["slices"]:
        itemgetter("slice", "sha256", "spots", "at" if entry["kind"] == "landmark" else "square")(piece)
        if entry["kind"] != "landmark":
            entry["names"][_runs(piece["runs"])[1].max()]
