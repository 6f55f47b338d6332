import io
import socket
import threading
from contextlib import contextmanager

import numpy as np
import uvicorn
from PIL import Image

from hana_client.web.app import create_app


@contextmanager
def serve_web_ui(client, **options):
    """Run the web UI's server in a thread, and yield its URL."""
    config = uvicorn.Config(
        create_app(client, **options), lifespan="off", ws="none", log_config=None
    )
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


def encode_pixels(pixels, image_format="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, image_format, **options)
    return file.getvalue()


def decode_pixels(data):
    return np.array(Image.open(io.BytesIO(data)).convert("RGB"))
