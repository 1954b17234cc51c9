"""The `image-attention` preset against the paper's settings, each fitted for the same time."""

import argparse
import time

import torch

from benchmarks.common import list_image_files, load_images, open_training_dataset, print_result
from jobs import config_loader
from tnf_core.decoders import build_decoder
from tnf_core.decoders.batch_encoder import BatchEncoder
from tnf_core.ops.devices import configure_process
from tnf_core.training.trainer import Trainer

# Float32, all pixels in every step, random initial tokens, and 300 solver steps at batch size 1.
_PAPER_OVERRIDES = {
    "decoder": {"float32": True, "points": 1 << 30, "learned_start": False, "solve_steps": 300},
    "run": {"batch": 1},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="a directory of training images")
    parser.add_argument("test", help="a directory of test images")
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--images", type=int, default=20, help="test images to tokenize")
    arguments = parser.parse_args()
    configure_process(1)
    for name, overrides in (("the paper's recipe", _PAPER_OVERRIDES), ("image-attention", {})):
        budget = {"train": {"minutes": arguments.minutes, "held_out": 1}}
        config, run_settings = config_loader.resolve_config(
            [config_loader.read_preset("image-attention"), budget, overrides]
        )
        torch.manual_seed(0)
        decoder = build_decoder(config)
        dataset = open_training_dataset(arguments.train, config)
        trainer = Trainer(decoder.recipe(dataset), config.train, None)
        trainer.run()
        test_files = list_image_files(arguments.test, arguments.images)
        images = list(load_images(test_files, config.signal).numpy())
        start_time = time.perf_counter()
        encoded = BatchEncoder(decoder, config.store.dtype, run_settings.batch)(images)
        print_result(
            name=name,
            fit_steps=trainer.state.step,
            psnr=float(encoded.psnr.mean()),
            encoded_per_second=len(images) / (time.perf_counter() - start_time),
        )


if __name__ == "__main__":
    main()
