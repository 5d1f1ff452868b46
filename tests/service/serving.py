"""Real services on 127.0.0.1, and small data to give them."""

import threading
import time
from contextlib import contextmanager

import httpx
import numpy as np
from PIL import Image

from perdure.model import Model
from perdure.service import create_app
from perdure.service.running import listening, server_for

COLOURS = {"red": (220, 30, 30), "green": (30, 200, 40), "blue": (30, 40, 220)}
TEXTS = {
    "card": ["my card is lost", "lost the card", "where is my card"],
    "money": ["transfer the money", "money transfer", "transfer my money"],
}


@contextmanager
def running(path, port=0, **options):
    """A client of a service that runs in a thread, and stops cleanly."""
    with listening("127.0.0.1", port) as listener:
        server = server_for(create_app(path, **options))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with client_of(listener.getsockname()[1]) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def client_of(port):
    # It never speaks TLS, and loading the certificates would take longer than most tests.
    return httpx.Client(
        base_url=f"http://127.0.0.1:{port}", trust_env=False, verify=False, timeout=60
    )


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def post(client, path, key=None, status=200, **body):
    response = client.post(path, json=body, headers={"Idempotency-Key": key} if key else {})
    assert response.status_code == status, response.text
    return response.json()


def blobs(count, seed=0, classes="abc"):
    """Rows of six numbers around one corner for each class, and their labels."""
    random = np.random.default_rng(seed)
    labels = [classes[row % len(classes)] for row in range(count)]
    centres = 4 * np.eye(6)[[ord(label) - ord("a") for label in labels]]
    return (centres + random.normal(size=(count, 6))).round(4), labels


def numbers_model(path, **settings):
    model = Model(**settings or {"width": 32})
    model.learn(*blobs(30))
    model.save(path)
    return path


def text_model(path, encoder):
    model = Model(width=64)
    texts, labels = zip(*((text, name) for name in TEXTS for text in TEXTS[name]), strict=True)
    model.learn(list(texts), labels, encoder=str(encoder))
    model.save(path)
    return path


def picture_folder(folder, each=6):
    """Noisy pictures of each colour, called `red0.png` and so on."""
    random = np.random.default_rng(0)
    folder.mkdir()
    for name, colour in COLOURS.items():
        for number in range(each):
            pixels = np.clip(colour + random.normal(0, 15, (32, 32, 3)), 0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / f"{name}{number}.png")
    return folder
