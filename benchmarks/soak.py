"""20,000 mixed requests from 32 clients: none lost, each as it would be alone, memory steady."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from common import parse_arguments, start_link
from hana_client import Client, Fading, HanaError
from hana_imaging.read import read_picture
from hana_imaging.write import encode_image

REQUEST_COUNT = 20_000
CLIENT_COUNT = 32
DISTINCT_REQUEST_COUNT = 500
ROUND_COUNT = 10
SAMPLE = Path(__file__).parents[1] / "samples" / "coffee.png"


def draw_request(rng: np.random.Generator, photo: np.ndarray) -> tuple[bytes, dict[str, object]]:
    """Mostly thumbnails, as those are what gets batched; also photographs, and damaged files."""
    kind = rng.random()
    settings = {"snr_db": rng.uniform(-6, 18), "sigma_e2": rng.uniform(0, 0.1)}
    settings["seed"] = int(rng.integers(1 << 40))
    height, width = (32, 32) if kind < 0.8 else rng.integers(1, 200 if kind < 0.99 else 400, 2)
    top = rng.integers(400 - height)
    left = rng.integers(600 - width)
    file = encode_image(photo[top : top + height, left : left + width])
    if kind < 0.2:
        settings["model"] = str(rng.choice(["hana", "swinjscc"]))
    elif kind < 0.23:
        settings["fading"] = Fading(4, 8, rician_k=1)
    return file[: len(file) // 2] if 0.5 < kind < 0.52 else file, settings


def send_request(client: Client, request: tuple[bytes, dict[str, object]]) -> np.ndarray | str:
    try:
        return client.send(request[0], **request[1]).pixels
    except HanaError as error:
        return str(error)


def main() -> int:
    args = parse_arguments(__doc__)
    rng = np.random.default_rng(0)
    photo = read_picture(SAMPLE)
    requests = [draw_request(rng, photo) for _ in range(DISTINCT_REQUEST_COUNT)]
    with (
        start_link(args, max_queue=24) as (first, processes),
        ThreadPoolExecutor(CLIENT_COUNT) as pool,
    ):
        expected = [send_request(first, request) for request in requests]

        def run_client(kinds: np.ndarray) -> list[int]:
            """Each answer's largest difference from the one alone. A wrong error counts as 255."""
            with Client(first.server) as client:
                pairs = [(send_request(client, requests[kind]), expected[kind]) for kind in kinds]
            return [
                255 * (str(a) != str(b))
                if str in (type(a), type(b))
                else int(abs(a.astype(int) - b).max())
                for a, b in pairs
            ]

        differences = []
        memory = []
        start_time = time.monotonic()
        for _ in range(ROUND_COUNT):
            partitions = np.array_split(
                rng.integers(DISTINCT_REQUEST_COUNT, size=REQUEST_COUNT // ROUND_COUNT),
                CLIENT_COUNT,
            )
            differences += [
                value for partition in pool.map(run_client, partitions) for value in partition
            ]
            memory.append([process.memory_info().rss for process in processes])
    growth = np.max(memory[2:], 0) / memory[1] - 1
    print(f"{len(differences)} answers in {time.monotonic() - start_time:.0f} s")
    print(f"{np.count_nonzero(differences)} differ from those alone, by at most {max(differences)}")
    print("memory growth after the first fifth:", ", ".join(f"{value:+.1%}" for value in growth))
    return int(max(differences) > 0 or growth.max() > 0.1)


if __name__ == "__main__":
    sys.exit(main())
