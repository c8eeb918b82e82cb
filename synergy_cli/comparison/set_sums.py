"""Running sums for each set of each group, in a time per value that doesn't depend on the number of sets."""

import numpy as np
import polars as pl

from synergy_cli.comparison.scan import StoredBatch, list_features
from synergy_cli.core.arrays import Array, Floats, Ints

MAX_NAME_SORTED_SETS = 2**16
SUM_COLUMNS = ("shift", "rows", "value", "magnitude", "min_magnitude", "error", "threshold", "squares")


class KeyIndex:
    """Numbers distinct integer keys from 0, in the order of their first occurrence."""

    def __init__(self) -> None:
        self.keys = np.empty(0, np.uint64)
        self._sorted_keys, self._sorted_indices = self.keys, np.empty(0, np.intp)

    def find_keys(self, keys: Array) -> Ints:
        """Return the index of each of `keys`, or −1."""
        if not len(self.keys):
            return np.full(len(keys), -1)
        positions = np.searchsorted(self._sorted_keys, keys).clip(max=len(self.keys) - 1)
        return np.where(self._sorted_keys[positions] == keys, self._sorted_indices[positions], -1)

    def add_keys(self, keys: Array) -> tuple[Ints, Ints]:
        """Return the index of each of `keys`, and the position in `keys` at which each new key first occurs."""
        distinct, inverse = np.unique(keys, return_inverse=True)
        indices, first_positions = self.find_keys(distinct), np.full(len(distinct), len(keys))
        is_new = indices < 0
        np.minimum.at(first_positions, inverse, np.arange(len(keys)))
        new_positions = np.sort(first_positions[is_new])
        if len(new_positions):
            indices[inverse[new_positions]] = len(self.keys) + np.arange(len(new_positions))
            insertions = np.searchsorted(self._sorted_keys, distinct[is_new])
            self._sorted_keys = np.insert(self._sorted_keys, insertions, distinct[is_new])
            self._sorted_indices = np.insert(self._sorted_indices, insertions, indices[is_new])
            self.keys = np.append(self.keys, keys[new_positions])
        return indices[inverse], new_positions


class SetTable:
    """Gives each set of each group a slot. Several results may share a table, which joins their sets."""

    def __init__(self) -> None:
        self._index = KeyIndex()
        self._frames: list[pl.DataFrame] = []
        self._frame = pl.DataFrame()

    def __len__(self) -> int:
        return len(self._index.keys)

    def get_frame(self) -> pl.DataFrame:
        """Return `group_key`, `set`, `size` and `features` of each slot, those of the empty sets included."""
        if self._frames:
            frames = (frame.select("group_key", "set", "size", list_features(frame.columns)) for frame in self._frames)
            self._frame, self._frames = pl.concat([self._frame, *frames], how="diagonal", rechunk=True), []
        return self._frame

    def assign_slots(self, batch: StoredBatch) -> Ints:
        """Return the slot of each entry of `batch`."""
        group_keys, known_keys = batch.metadata["group_key"].to_numpy(), self._index.keys
        keys = group_keys.repeat(batch.entry_counts) ^ batch.entries["set"].to_numpy()
        # Most explanations list the same sets as the first of their group, whose slots follow its empty set's.
        slots = (self._index.find_keys(group_keys) - batch.entry_offsets).repeat(batch.entry_counts)
        slots += np.arange(len(keys))
        is_miss = slots.view(np.uintp) >= len(known_keys)
        if len(known_keys):
            is_miss |= known_keys.take(slots, mode="clip") != keys
        if len(misses := np.flatnonzero(is_miss)):
            slots[misses], new_positions = self._index.add_keys(keys[misses])
            entries = batch.entries[misses[new_positions]]
            self._frames.append(entries.with_columns(group_key=entries["set"] ^ pl.Series(keys[misses[new_positions]])))
        return slots


class SetSums:
    def __init__(self, table: SetTable) -> None:
        self._table = table
        self._sums: dict[str, Floats] = {name: np.zeros(0) for name in SUM_COLUMNS}

    def add_batch(self, batch: StoredBatch) -> Ints:
        """Add the entries of `batch`, and return the slot of each."""
        slots, sums = self._table.assign_slots(batch), self._sums
        if len(self._table) > (capacity := len(sums["rows"])):
            padding = (0, max(len(self._table) - capacity, capacity // 2))
            sums |= {name: np.pad(column, padding) for name, column in sums.items()}
        first_entries = np.flatnonzero(sums["rows"].take(slots) == 0)
        sums["shift"][slots[first_entries]] = batch.values[first_entries]
        magnitudes = abs(batch.values)
        np.add.at(sums["rows"], slots, 1.0)
        np.add.at(sums["value"], slots, batch.values)
        np.add.at(sums["magnitude"], slots, magnitudes)
        np.add.at(sums["error"], slots, batch.errors)
        magnitudes -= batch.errors
        np.add.at(sums["min_magnitude"], slots, magnitudes.clip(0, out=magnitudes))
        # Squares are taken about an early value of the slot, which is stable when |mean| ≫ standard deviation.
        deviations = sums["shift"].take(slots) - batch.values
        np.add.at(sums["squares"], slots, np.square(deviations, out=deviations))
        if (thresholds := np.nan_to_num(batch.metadata["threshold"].to_numpy(), posinf=0)).any():
            np.add.at(sums["threshold"], slots, thresholds.repeat(batch.entry_counts))
        return slots

    def build_frame(self, group_keys: pl.Series) -> pl.DataFrame:
        """Return `slot`, the table's columns, `group` (an index into `group_keys`) and the sums of each listed set.

        They are sorted by `group`, descending `magnitude` and `size`. `squares` is the sum of squared deviations from
        the mean of the rows that list the set.
        """
        table, group_index = self._table.get_frame(), KeyIndex()
        group_index.add_keys(group_keys.to_numpy())
        sizes, groups = table["size"].to_numpy(), group_index.find_keys(table["group_key"].to_numpy())
        slots: Ints = np.flatnonzero(self._sums["rows"])
        slots = slots[sizes[slots] > 0]
        slots = sort_sets(table, slots, groups, -self._sums["magnitude"], sizes)
        sums = {name: column.take(slots) for name, column in self._sums.items()}
        shifts = sums.pop("shift")
        sums["squares"] = (sums["squares"] - (sums["value"] - sums["rows"] * shifts) ** 2 / sums["rows"]).clip(0)
        return table[slots].hstack(
            pl.DataFrame(sums | {"slot": slots, "group": groups[slots]}).cast({"rows": pl.Int64})
        )


def sort_sets(sets: pl.DataFrame, indices: Ints, *keys: Array) -> Ints:
    """Sort `indices` into `sets` by `keys` [set]. Ties go by `features`, or in a large table keep their order."""
    if len(indices) <= MAX_NAME_SORTED_SETS:
        indices = indices[sets["features"].gather(indices).list.join("\0").arg_sort().to_numpy()]
    return indices[np.lexsort([key.take(indices) for key in reversed(keys)])]
