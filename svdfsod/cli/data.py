"""``svdfsod data download`` and ``svdfsod data shots``."""

import argparse
from pathlib import Path

from ..errors import UserError

DOWNLOADS = ("voc2007", "voc2012", "vocsplit", "coco2014", "coco2017", "cocosplit")


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("data", help="download data sets, and draw shots")
    actions = parser.add_subparsers(metavar="ACTION", required=True)

    summary = "fetch data sets and published shot lists; what is there already is kept"
    download = actions.add_parser("download", help=summary, description=summary)
    download.add_argument("names", nargs="+", choices=DOWNLOADS)
    download.add_argument(
        "--seeds", nargs="+", type=int, default=[0], metavar="N", help="for cocosplit (0)"
    )
    download.set_defaults(run=run_download)

    summary = "draw exactly K objects per class into shot files, or regenerate TFA's VOC lists"
    shots = actions.add_parser("shots", help=summary, description=summary)
    what = shots.add_mutually_exclusive_group(required=True)
    what.add_argument("dataset", nargs="?", help="to draw from, such as voc_2007_trainval_all1")
    what.add_argument("--tfa-seeds", nargs="+", type=int, metavar="N", help="from 1 to 29 in TFA")
    add = shots.add_argument
    add("--shots", nargs="+", type=int, default=[1, 2, 3, 5, 10], metavar="K", help="(1 2 3 5 10)")
    add("--seeds", nargs="+", type=int, default=[0], metavar="N", help="(0)")
    add("--output", type=Path, metavar="DIR", help="(shots/ under the data root)")
    shots.set_defaults(run=run_shots)

    for action in (download, shots):
        action.add_argument(
            "--root", default="", metavar="DIR", help="($DETECTRON2_DATASETS, or datasets/)"
        )


def run_download(args: argparse.Namespace) -> None:
    from ..data.download import download, items_of
    from ..data.sources import data_root

    root = data_root(args.root)
    for name in args.names:
        filled = download(items_of(name, args.seeds), root)
        print(f"{name} is {'now' if filled else 'already'} in {root}")


def run_shots(args: argparse.Namespace) -> None:
    from ..data.names import parse_name
    from ..data.shots import draw_shots, write_shot_file
    from ..data.sources import data_root, read_source
    from ..data.tfa_seeds import write_tfa_seeds

    root = data_root(args.root)
    if args.tfa_seeds:
        print(*write_tfa_seeds(root, args.tfa_seeds), sep="\n")
        return
    name = parse_name(args.dataset)
    if name is None or name.shots:
        raise UserError(f"{args.dataset!r} is not a whole data set, like voc_2007_trainval_all1")
    if min(args.shots) < 1 or min(args.seeds) < 0:
        raise UserError("--shots start at 1, and --seeds at 0")
    records = read_source(name.source, root)
    for seed in args.seeds:
        for k in args.shots:
            draw = f"{args.dataset}_{k}shot_draw{seed}"
            path = (args.output or root / "shots") / f"{draw}.json"
            write_shot_file(path, draw, draw_shots(records, name.classes, k, seed))
            print(path)
