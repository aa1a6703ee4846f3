"""Draws an image with a diffusers pipeline, stock and then patched as a whole. It needs diffusers."""

import sys

import torch
from diffusers import DiffusionPipeline

from common import DEVICE, argument_parser, compare

MODEL = "stable-diffusion-v1-5/stable-diffusion-v1-5"


def main() -> None:
    parser = argument_parser(__doc__, MODEL, "A lighthouse in a storm, oil on canvas")
    parser.add_argument("--steps", type=int, default=30, help="of denoising")
    parser.add_argument("--output", default="image.png", help="the file for the patched pipeline's image")
    args = parser.parse_args()
    try:
        pipeline = DiffusionPipeline.from_pretrained(args.model, torch_dtype=getattr(torch, args.dtype)).to(DEVICE)
    except (OSError, ValueError) as error:
        sys.exit(f"error: expected the hub name or folder of a diffusers pipeline, got {args.model!r}\n{error}")
    pipeline.set_progress_bar_config(disable=True)

    def draw() -> str:
        image = pipeline(args.text, num_inference_steps=args.steps, generator=torch.Generator().manual_seed(0)).images[
            0
        ]
        image.save(args.output)
        return f"{image.width} x {image.height} pixels, in {args.output}"

    compare(pipeline, draw)


if __name__ == "__main__":
    main()
