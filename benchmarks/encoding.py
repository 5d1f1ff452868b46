"""Feature extraction against the plain loop of a library's tutorial, in one run.

    python benchmarks/encoding.py [--encoder timm/resnet18.a1_in1k] [--pictures FOLDER]

Both sides get the same files, weights, preprocessing and PyTorch threads. The plain loop decodes
32 pictures, runs the network on them in the default memory format, and repeats.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from perdure.data.folders import all_files
from perdure.data.rows import Notices
from perdure.encoders.loading import load_image_encoder
from perdure.encoders.pictures import encode_pictures


def made_up_photographs(folder, count):
    """JPEG files of 1,024 × 768 with detail at several scales."""
    random = np.random.default_rng(0)
    for number in range(count):
        coarse = Image.fromarray(random.integers(0, 224, (24, 32, 3), np.uint8))
        smooth = np.asarray(coarse.resize((1024, 768)))
        grain = random.integers(0, 16, (768, 1024, 1), np.uint8)
        Image.fromarray(np.minimum(smooth, 239) + grain).save(folder / f"{number}.jpg", quality=90)
    return folder


def plain_loop(name):
    if name.startswith("timm/"):
        import timm

        model = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0).eval()
        prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

        def features(pictures):
            return model(torch.stack([prepare(picture) for picture in pictures]))
    else:
        from transformers import AutoImageProcessor, AutoModel

        processor = AutoImageProcessor.from_pretrained(name, backend="pil")
        model = AutoModel.from_pretrained(name).eval()

        def features(pictures):
            return model(**processor(pictures, return_tensors="pt")).pooler_output.flatten(1)

    @torch.inference_mode()
    def run(paths):
        batches = (paths[at : at + 32] for at in range(0, len(paths), 32))
        opened = ([Image.open(path).convert("RGB") for path in batch] for batch in batches)
        return torch.cat([features(pictures) for pictures in opened]).numpy()

    return run


def timed(run, paths):
    """The result, and the seconds on the clock and on the processors."""
    started = np.array([time.perf_counter(), time.process_time()])
    return run(paths), np.array([time.perf_counter(), time.process_time()]) - started


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--encoder", default="timm/resnet18.a1_in1k")
    parser.add_argument("--pictures", type=Path, help="by default, made-up photographs")
    parser.add_argument("--count", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    plain, encoder = plain_loop(arguments.encoder), load_image_encoder(arguments.encoder, crop=True)

    def ours(paths):
        return np.array(list(encode_pictures(encoder, paths, Notices())))

    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.pictures or made_up_photographs(Path(scratch), arguments.count)
        paths = list(all_files(folder, Notices()))[: arguments.count]
        plain(paths[:2])
        seconds = {"plain loop": [], "perdure": [], "perdure, cached": []}
        for number in range(arguments.rounds):
            os.environ["PERDURE_CACHE"] = str(Path(scratch, f"cache{number}"))
            results = {}
            for side, run in zip(seconds, (plain, ours, ours), strict=True):
                results[side], taken = timed(run, paths)
                seconds[side].append(taken)

    expected = results["plain loop"]
    error = np.abs(results["perdure"] - expected).max() / np.abs(expected).max()
    print(f"{arguments.encoder}, {len(paths)} pictures, {torch.get_num_threads()} PyTorch threads")
    print(f"Largest difference in a feature: {error:.1e} of the largest feature")
    print(f"{'':16} {'ms a picture':>13} {'speed-up':>9} {'in CPU time':>12}")
    for side, taken in seconds.items():
        clock, processor = np.median(np.divide(seconds["plain loop"], taken), axis=0)
        each = 1000 * statistics.median(wall for wall, _ in taken) / len(paths)
        print(f"{side:16} {each:13.2f} {clock:9.2f} {processor:12.2f}")


if __name__ == "__main__":
    main()
