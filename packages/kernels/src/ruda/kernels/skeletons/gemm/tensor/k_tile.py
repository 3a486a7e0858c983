"""Where the elements of one operand's K tile lie in shared memory."""

from typing import NamedTuple

from ruda.kernels.skeletons.axes import Index

# A K tile is made of rows, which are moved a chunk at a time. A row covers every bank once.
ROW_BYTES, CHUNK_BYTES = 128, 16


class KTile(NamedTuple):
    """`lines` by `width` of K. Each row is a line or, `along_lines`, `width` lines at one K.

    Eight rows that are read together must fall in different banks. If it is `swizzled`, each row has its chunks in
    another order, which is the one that TMA and `wgmma` know. Otherwise rows are padded.
    """

    lines: int
    itemsize: int
    along_lines: bool
    swizzled: bool

    @property
    def width(self) -> int:
        return ROW_BYTES // self.itemsize

    @property
    def chunk(self) -> int:
        return CHUNK_BYTES // self.itemsize

    @property
    def pitch(self) -> int:
        """In bytes. Singles that lie along the lines are read two chunks from each of four rows."""
        return ROW_BYTES + (0 if self.swizzled else CHUNK_BYTES * (2 if self.along_lines and self.itemsize == 4 else 1))

    @property
    def bytes(self) -> int:
        return self.lines * self.pitch

    def _row_and_byte(self, line: Index, k: Index) -> tuple[Index, Index]:
        if self.along_lines:
            return line // self.width * self.width + k, line % self.width * self.itemsize
        return line, k * self.itemsize

    def at(self, line: Index, k: Index) -> Index:
        """The byte at which an element lies."""
        row, byte = self._row_and_byte(line, k)
        return row * self.pitch + (byte ^ (row % 8 * CHUNK_BYTES) if self.swizzled else byte)

    def moved(self, start: Index, lines: int, k: int) -> Index:
        """`at` of an element that many further on than the one at `start`.

        It must be a multiple of 8 rows further, and adding the coordinates must carry nothing within a row.
        """
        rows, byte = self._row_and_byte(lines, k)
        return (start ^ byte if self.swizzled else start + byte) + rows * self.pitch
