"""Random access to a sliding window of a capture that arrives in chunks."""

from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from hana.errors import InvalidInput
from hana.settings import MAX_ANTENNAS

type Capture = np.ndarray | Iterable[np.ndarray]
"""Complex [n_rx, n], or [n] for one antenna; or consecutive chunks of that form."""

MAX_CHUNK_LENGTH = 1 << 17  # longer chunks are copied in parts, so a memory map is never loaded
MAX_AMPLITUDE = 1e15  # of I and Q, so that sums of squares do not overflow float32


class SampleBuffer:
    """Reads ahead on demand, and holds samples until they are discarded.

    Args:
        capture: The samples. Each chunk is copied, so its producer may reuse the memory.
    """

    def __init__(self, capture: Capture) -> None:
        self._source = _split_chunks([capture] if isinstance(capture, np.ndarray) else capture)
        self._chunks: deque[tuple[int, np.ndarray]] = deque()  # each with its first index
        self._n_rx = 1
        self.sample_count = 0  # that have been read from the source

    def count_available(self, stop: int) -> int:
        """Return `stop`, or the capture's length if that is less."""
        while self.sample_count < stop and (chunk := next(self._source, None)) is not None:
            self._append(chunk)
        return min(stop, self.sample_count)

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return the samples from `start` to `stop`, complex64 [n_rx, n], not to be written to.

        Indices outside the capture, and discarded ones, read as zeros.
        """
        self.count_available(stop)
        overlapping = [
            (offset, chunk)
            for offset, chunk in self._chunks
            if offset < stop and start < offset + chunk.shape[1]
        ]
        if len(overlapping) == 1:
            offset, chunk = overlapping[0]
            if offset <= start and stop <= offset + chunk.shape[1]:
                return chunk[:, start - offset : stop - offset]
        samples = np.zeros((self._n_rx, stop - start), np.complex64)
        for offset, chunk in overlapping:
            part = chunk[:, max(start - offset, 0) : stop - offset]
            samples[:, max(offset - start, 0) :][:, : part.shape[1]] = part
        return samples

    def discard(self, stop: int) -> None:
        """Release the chunks that lie wholly before index `stop`."""
        while self._chunks and self._chunks[0][0] + self._chunks[0][1].shape[1] <= stop:
            self._chunks.popleft()

    def _append(self, chunk: np.ndarray) -> None:
        if self.sample_count and len(chunk) != self._n_rx:
            raise InvalidInput(
                f"capture has {len(chunk)} antennas at sample {self.sample_count}, "
                f"expected {self._n_rx} as before"
            )
        is_valid = np.abs(chunk.view(np.float32)) <= MAX_AMPLITUDE
        if not is_valid.all():
            index = self.sample_count + int(is_valid.all(0).argmin()) // 2
            raise InvalidInput(
                f"capture has NaN or a value beyond ±{MAX_AMPLITUDE:g} at sample {index}; "
                "check the sample format"
            )
        self._chunks.append((self.sample_count, chunk))
        self._n_rx = len(chunk)
        self.sample_count += chunk.shape[1]


def _split_chunks(chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    for chunk in chunks:
        samples = np.atleast_2d(chunk)
        if samples.dtype.kind != "c" or samples.ndim != 2 or not 0 < len(samples) <= MAX_ANTENNAS:
            raise InvalidInput(
                f"capture is {samples.dtype} {list(np.shape(chunk))}, expected complex [n] or "
                f"[n_rx, n] with n_rx from 1 to {MAX_ANTENNAS}"
            )
        for start in range(0, samples.shape[1], MAX_CHUNK_LENGTH):
            yield np.array(samples[:, start : start + MAX_CHUNK_LENGTH], np.complex64, order="C")
