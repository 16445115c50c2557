"""One message of an exchange: some chunks, of which each audience needs one window.

Each reader reads a portion of the rows, and cuts a parcel out of it for each audience.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from shardload.arrays import starts_of
from shardload.core.needs import ADDRESS, HEIGHT, KEPT, NEED_COLUMNS, PITCH, SKIPPED, Ranks
from shardload.core.parcels import Audience, Delivery, Parcels, Receipt
from shardload.core.portions import Copies
from shardload.core.rectangles import rectangles
from shardload.ranks.topology import Topology
from shardload.storage.files import File

_LEAST_PORTION_BYTES = 256 << 10  # a smaller request takes about as long
_LEAST_PARCEL_BYTES = 64 << 10


class ChunksMessage:
    """`windows` has the needs of each chunk and audience."""

    def __init__(
        self,
        copies: Copies,
        topology: Topology,
        windows: np.ndarray,
        audiences: Sequence[Audience],
        readers: Mapping[Ranks, Ranks],
        round_bytes: int,
        turn: int,
    ) -> None:
        self._copies = copies
        self._topology = topology
        self._audiences = audiences
        self._turn = turn
        # A piece is one field's rows. Chunks may have one in common, such as a scale for the whole matrix.
        fields = windows.swapaxes(1, 2).reshape(-1, len(audiences), NEED_COLUMNS)
        order = fields[:, 0, ADDRESS].argsort(kind="stable")
        order = order[fields[order, 0, HEIGHT] > 0]
        is_new = np.diff(fields[order], axis=0, prepend=-1).any((1, 2))
        self._pieces = fields[order[is_new]]
        self._piece_of = np.zeros(windows.shape[::2], np.int64)
        self._piece_of.ravel()[order] = is_new.cumsum() - 1
        self._portions = copies.portions(self._pieces[:, 0], readers, self._share_bytes(round_bytes), turn)

    def loads(self) -> dict[int, int]:
        """Return the most bytes of each reader's buffer."""
        portions = self._portions
        kept = self._pieces[portions["piece"], :, KEPT]
        is_cut = (kept != portions["pitch"][:, None]).any(1)
        sizes = portions["height"] * (portions["pitch"] + is_cut * np.minimum(kept, portions["width"][:, None]).sum(1))
        readers, firsts = np.unique(portions["reader"], return_index=True)
        return dict(zip(readers.tolist(), np.add.reduceat(sizes, firsts).tolist(), strict=True))

    def delivery(self) -> Delivery | None:
        """Return None if this rank sends none of the message."""
        portions = self._portions[self._portions["reader"] == self._topology.rank]
        audience_of, portion_of, lefts, widths = self._overlaps(portions, np.arange(len(self._audiences)))
        if not len(widths):
            return None
        lengths = (portions["height"] - 1) * portions["pitch"] + portions["width"]
        read_at = starts_of(lengths)
        own = portions[portion_of]
        sources = read_at[portion_of] + lefts - own["left"]
        places = rectangles(source=sources, source_pitch=own["pitch"], height=own["height"], width=widths)
        parcels, cuts = self._lay_out(audience_of, own["reader"], places, int(lengths.sum()))
        return Delivery(self._reads(portions, read_at, lengths), cuts, parcels)

    def receipt(self, own_audiences: np.ndarray) -> tuple[Receipt, np.ndarray]:
        """Also return where each chunk's fields are staged, for each of this rank's audiences."""
        pieces = self._pieces[:, own_audiences].swapaxes(0, 1)
        sizes = pieces[..., HEIGHT] * pieces[..., KEPT]
        staged_at = starts_of(sizes)
        position_of, portion_of, lefts, widths = self._overlaps(self._portions, own_audiences)
        portions = self._portions[portion_of]
        windows = pieces[position_of, portions["piece"]]
        targets = staged_at[position_of, portions["piece"]] + portions["top"] * windows[:, KEPT]
        targets += lefts - windows[:, SKIPPED]
        places = rectangles(source=targets, source_pitch=windows[:, KEPT], height=portions["height"], width=widths)
        staged_bytes = int(sizes.sum())
        parcels, cuts = self._lay_out(own_audiences[position_of], portions["reader"], places, staged_bytes)
        return Receipt(parcels, _reversed(cuts), staged_bytes), staged_at[:, self._piece_of].swapaxes(0, 1)

    def _share_bytes(self, round_bytes: int) -> int:
        """Return how much one rank reads. The more they send on, the more ranks share the work."""
        heights = self._pieces[:, 0, HEIGHT]
        read_bytes = int(heights @ self._pieces[:, 0, PITCH])
        window_bytes = heights @ self._pieces[..., KEPT]
        sent_bytes = int(window_bytes @ list(map(len, self._audiences)))
        balanced = min(_LEAST_PORTION_BYTES, round_bytes * read_bytes // sent_bytes)
        least = _LEAST_PARCEL_BYTES * read_bytes // int(window_bytes.max())
        most = round_bytes * read_bytes // (read_bytes + int(window_bytes.sum()))
        return max(1, min(max(balanced, least), most))

    def _lay_out(
        self, audiences: np.ndarray, readers: np.ndarray, places: np.ndarray, used: int
    ) -> tuple[Parcels, np.ndarray]:
        """Join the rectangles of each audience and reader, whose sources are their `places` in a buffer.

        Those that lie end to end are a parcel already. For the others, return the copies to after the `used` bytes.
        """
        starts = places["source"]
        sizes = places["height"] * places["width"]
        is_first = np.append(True, (audiences[1:] != audiences[:-1]) | (readers[1:] != readers[:-1]))
        firsts = np.flatnonzero(is_first)
        follows = np.append(True, starts[1:] == starts[:-1] + sizes[:-1])
        has_no_gaps = (places["width"] == places["source_pitch"]) | (places["height"] == 1)
        is_copied = ~np.logical_and.reduceat(has_no_gaps & (is_first | follows), firsts)[is_first.cumsum() - 1]
        copied_sizes = sizes * is_copied
        places["target"] = np.where(is_copied, used + starts_of(copied_sizes), starts)
        places["target_pitch"] = places["width"]
        laid_at = places["target"][firsts]
        table = np.stack([audiences[firsts], readers[firsts], laid_at, laid_at + np.add.reduceat(sizes, firsts)], 1)
        nbytes = used + int(copied_sizes.sum())
        return Parcels(table, nbytes, self._topology, self._audiences, self._turn), places[is_copied]

    def _overlaps(self, portions: np.ndarray, audiences: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the positions of each audience and portion that meet, and the left and width of what they share."""
        windows = self._pieces[portions["piece"], audiences[:, None]]
        lefts = np.maximum(portions["left"], windows[..., SKIPPED])
        rights = np.minimum(portions["left"] + portions["width"], windows[..., SKIPPED] + windows[..., KEPT])
        meets = lefts < rights
        return *meets.nonzero(), lefts[meets], (rights - lefts)[meets]

    def _reads(self, portions: np.ndarray, read_at: np.ndarray, lengths: np.ndarray) -> list[tuple[File, int, slice]]:
        """Portions that follow each other in a file are one read."""
        copies, offsets = portions["copy"], portions["offset"]
        goes_on = (copies[1:] == copies[:-1]) & (offsets[1:] == offsets[:-1] + lengths[:-1])
        firsts = np.flatnonzero(~np.append(False, goes_on))
        bounds = [*read_at[firsts].tolist(), int(lengths.sum())]
        files = [self._copies.listed[number].readable for number in copies[firsts].tolist()]
        return list(zip(files, offsets[firsts].tolist(), map(slice, bounds, bounds[1:]), strict=True))


def _reversed(cuts: np.ndarray) -> np.ndarray:
    table = cuts.copy()
    for one, other in (("source", "target"), ("source_pitch", "target_pitch")):
        table[one], table[other] = cuts[other], cuts[one]
    return table
