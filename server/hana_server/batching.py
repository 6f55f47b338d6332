"""Dynamic batching of compatible requests, with no wait for further requests to arrive."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass

from hana.errors import HanaError
from hana.service.rpc_handler import convert_to_hana_error

MAX_BATCHES_IN_FLIGHT = 4
"""The maximum number of concurrent batches, which is enough to keep all three services busy."""


@dataclass
class _QueueEntry[Item, Result]:
    key: Hashable
    item: Item
    max_batch_size: int
    result_future: asyncio.Future[Result | HanaError]
    on_release: Callable[[], None]


class Batcher[Item, Result]:
    """A queue that batches its oldest item with the other items of the same key.

    A batch starts whenever fewer than MAX_BATCHES_IN_FLIGHT are running.

    Args:
        process_batch: A coroutine function that returns one result per item, in order.
    """

    def __init__(self, process_batch: Callable[[list[Item]], Awaitable[list[Result]]]) -> None:
        self.process_batch = process_batch
        self.pending_entries: list[_QueueEntry[Item, Result]] = []
        self.batch_tasks: set[asyncio.Task[None]] = set()

    def submit(
        self, key: Hashable, item: Item, max_batch_size: int, on_release: Callable[[], None]
    ) -> asyncio.Future[Result | HanaError]:
        """Queue an item.

        Args:
            key: Items with equal keys can share a batch.
            item: The input of `process_batch`.
            max_batch_size: The maximum size of a batch that starts with this item.
            on_release: Called once the item has left the queue and no running batch uses it.

        Returns:
            A future of the result or the batch's error. Cancel it to withdraw the item.
        """
        loop = asyncio.get_running_loop()
        self.pending_entries.append(
            _QueueEntry(key, item, max_batch_size, loop.create_future(), on_release)
        )
        loop.call_soon(self._dispatch_batches)
        return self.pending_entries[-1].result_future

    def _dispatch_batches(self) -> None:
        while self.pending_entries and len(self.batch_tasks) < MAX_BATCHES_IN_FLIGHT:
            oldest = self.pending_entries[0]
            remaining = []
            batch: list[_QueueEntry[Item, Result]] = []
            for entry in self.pending_entries:
                if entry.result_future.cancelled():
                    entry.on_release()
                elif entry.key == oldest.key and len(batch) < oldest.max_batch_size:
                    batch.append(entry)
                else:
                    remaining.append(entry)
            self.pending_entries = remaining
            if batch:
                self._start_batch(batch)

    def _start_batch(self, batch: list[_QueueEntry[Item, Result]]) -> None:
        task = asyncio.create_task(self._run_batch(batch))
        self.batch_tasks.add(task)

        def cancel_if_abandoned(_: object) -> None:
            if all(entry.result_future.cancelled() for entry in batch):
                task.cancel()

        def release_batch(_: object) -> None:
            for entry in batch:
                entry.on_release()
            self.batch_tasks.remove(task)
            self._dispatch_batches()

        for entry in batch:
            entry.result_future.add_done_callback(cancel_if_abandoned)
        task.add_done_callback(release_batch)

    async def _run_batch(self, batch: list[_QueueEntry[Item, Result]]) -> None:
        results: Sequence[Result | HanaError]
        try:
            results = await self.process_batch([entry.item for entry in batch])
        except Exception as error:
            results = [convert_to_hana_error(error)] * len(batch)
        for index, entry in enumerate(batch):
            if not entry.result_future.done():
                entry.result_future.set_result(results[index])
