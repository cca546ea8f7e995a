"""Writes checkpoints with the svdfsod that is on PYTHONPATH, and the detections that it gives.

`python write_checkpoints.py FOLDER KIND ...` fills FOLDER with one archive for each kind of
detector. Those in v1/ came from commit f9ef3c9, and those in v2/ from the commit that added them.
The models are tiny and barely trained.
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

import svdfsod
from svdfsod.engine import train

TINY = {
    "MODEL.DEVICE": "cpu",
    "MODEL.WEIGHTS": "",
    "MODEL.PIXEL_STD": [2000, 2000, 2000],
    "MODEL.RESNETS.DEPTH": 50,
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 4,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 2,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 4,
    "MODEL.BACKBONE.FREEZE_AT": 5,
    "MODEL.FPN.OUT_CHANNELS": 8,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 16,
    "MODEL.DICTIONARY.NUM_CODEWORDS": 4,
    "MODEL.RPN.PRE_NMS_TOPK_TRAIN": 40,
    "MODEL.RPN.PRE_NMS_TOPK_TEST": 20,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 10,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 16,
    "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.0,
    "TEST.DETECTIONS_PER_IMAGE": 8,
    "INPUT.MIN_SIZE_TRAIN": (64,),
    "INPUT.MIN_SIZE_TEST": 64,
    "DATALOADER.NUM_WORKERS": 0,
    "SOLVER.IMS_PER_BATCH": 2,
    "SOLVER.BASE_LR": 0.002,
    "SOLVER.MAX_ITER": 4,
    "SOLVER.STEPS": (),
    "SOLVER.WARMUP_ITERS": 0,
    "OWN_DATA.TRAIN": "export/labels.json",
    "OWN_DATA.NOVEL_CLASSES": ["blue"],
}
CASCADE = {
    "MODEL.ROI_HEADS.NAME": "DictionaryCascadeROIHeads",
    "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True,
}
KINDS = {
    "mpsr": ("voc/mpsr_svd_base", {"MODEL.MPSR.REGRESSION_FC_DIMS": [8]}),
    "defrcn": ("voc/defrcn_svd_base", {}),
    "cascade": ("voc/tfa_fc_svd_base", CASCADE),
    "stock": ("voc/tfa_fc_base", {"MODEL.ROI_HEADS.NAME": "StandardROIHeads"}),
    "fsce": ("voc/fsce_svd_base", {"SOLVER.CHECKPOINT_PERIOD": 3}),
    "tokens": ("voc/dinov2_base", {}),
}
TOKENS = {
    "MODEL.TOKENS.ENCODER": "local-dir:encoder",
    "MODEL.TOKENS.COUNT": 64,
}


def write_export():
    """Twenty images of coarse noise, each with a red, a green and a blue square."""
    Path("export/photos").mkdir(parents=True)
    rng, names = np.random.default_rng(0), ["red", "green", "blue"]
    images, boxes = [], []
    for i in range(20):
        pixels = rng.integers(0, 160, (8, 8, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
        for channel in range(3):
            x, y = 2 + 20 * channel, int(rng.integers(44))
            pixels[y : y + 18, x : x + 18, channel] = 255
            boxes.append({"image_id": i, "category_id": channel, "bbox": [x, y, 18, 18]})
        name = f"{rng.integers(10**8):x}.png"
        Image.fromarray(pixels).save(f"export/photos/{name}")
        images.append({"id": i, "file_name": f"photos/{name}", "width": 64, "height": 64})
    categories = [{"id": i, "name": name} for i, name in enumerate(names)]
    content = {"images": images, "annotations": boxes, "categories": categories}
    Path("export/labels.json").write_text(json.dumps(content))


def write_encoder(depth=1):
    arguments = {"embed_dim": 8, "depth": depth, "num_heads": 2, "img_size": 56}
    model = timm.create_model(name := "vit_small_patch14_dinov2", **arguments)
    Path("encoder").mkdir()
    save_file(model.state_dict(), "encoder/model.safetensors")
    about = {"architecture": name, "model_args": arguments, "pretrained_cfg": model.pretrained_cfg}
    Path("encoder/config.json").write_text(json.dumps(about))


def run(recipe, folder, settings):
    settings = TINY | settings | {"OUTPUT_DIR": folder}
    overrides = [item for pair in settings.items() for item in pair]
    train(svdfsod.load_config(f"configs/{recipe}.yaml", overrides))
    for name in ("log.txt", ".lock", *(x.name for x in Path(folder).glob("events.*"))):
        Path(folder, name).unlink(missing_ok=True)


def write_token_detector(recipe):
    """One with an added class. It runs in float32, and its weights are coarse, to pack well."""
    torch.cpu._is_avx512_bf16_supported = bool
    write_encoder(depth=2)
    run(recipe, "base", TOKENS)
    stored = torch.load("base/model_final.pth")
    del stored["optimizer"]
    stored["model"] = {
        key: (x * 16).round() / 16 + 0.0 if key.endswith("weight") else x
        for key, x in stored["model"].items()
    }
    torch.save(stored, "base/model_final.pth")
    svdfsod.add_classes("base/model_final.pth", "export/labels.json", "more.pth", device="cpu")
    shutil.rmtree("base")


def main(output, kinds):
    for kind in kinds:
        recipe, settings = KINDS[kind]
        shutil.rmtree(scratch := Path(tempfile.gettempdir(), "stored"), ignore_errors=True)
        scratch.mkdir()
        os.chdir(scratch)
        torch.manual_seed(0)
        write_export()
        if kind == "tokens":
            write_token_detector(recipe)
        else:
            run(recipe, "base", settings)
        if kind == "fsce":
            write_encoder()
            start = {"MODEL.WEIGHTS": "base/model_final.pth", "FEWSHOT.SHOTS": 3}
            run("voc/fsce_svd_finetune", "finetune", start | {"MODEL.CONTRASTIVE.DIM": 4})
            options = {"encoder": "local-dir:encoder", "size": 56, "device": "cpu"}
            svdfsod.add_classes("base/model_final.pth", "export/labels.json", "more.pth", **options)
        image, expected = min(Path("export/photos").iterdir()), {}
        for path in sorted(Path().rglob("*.pth")):
            found = svdfsod.Predictor(path, "cpu")(image)
            columns = (found.pred_classes[:, None], found.scores[:, None], found.pred_boxes.tensor)
            expected[str(path)] = torch.cat(columns, 1).tolist()
        Path("detections.json").write_text(json.dumps({"image": str(image), "found": expected}))
        with tarfile.open(output / f"checkpoints_{kind}.tar.xz", "w:xz") as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:])
