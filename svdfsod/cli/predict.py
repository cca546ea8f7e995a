"""``svdfsod predict``."""

import argparse

from ..errors import refuse


def add_parser(commands: argparse._SubParsersAction) -> None:
    summary = "draw and list a checkpoint's detections for images or folders"
    parser = commands.add_parser("predict", help=summary, description=summary)
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="from svdfsod train or svdfsod graft")
    add("images", nargs="+", metavar="IMAGES", help="files, and folders to search")
    add("--output", default="output/predictions", metavar="DIR", help="a new folder (%(default)s)")
    add("--min-score", type=float, default=0.5, metavar="S", help="(%(default)s)")
    add("--maps", action="store_true", help="also draw G, D, the codewords and the spectrum")
    add("--device", help="(cuda if there is a GPU, or else cpu)")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from ..experiments.predict import predict

    options = {"min_score": args.min_score, "maps": args.maps, "device": args.device}
    content = predict(args.checkpoint, args.images, args.output, **options)
    print(
        f"{len(content['annotations'])} objects in {len(content['images'])} images: {args.output}"
    )
    refuse("some images were skipped:", content["skipped"])
