"""The settings of the RoI heads and of calibration. Each file in hosts/ adds its own."""

from detectron2.config import CfgNode


def add(cfg: CfgNode) -> None:
    dictionary = cfg.MODEL.DICTIONARY = CfgNode()
    # Q of Eq. 2: the number of codewords in the codebook.
    dictionary.NUM_CODEWORDS = 24
    # Lambda of Eq. 6: the weight of `loss_kl`. At 0, the remap of Eq. 4 and 5 is not built.
    dictionary.KL_WEIGHT = 1.0
    # "paper" follows the equations. "released" follows the authors' code; see docs/method.md.
    dictionary.PRESET = "paper"
    # The weight decay of the codewords.
    dictionary.CODEWORD_DECAY = 1e-4
    # The weight decay of the smoothing factors. Decay would pull them far below their useful range.
    dictionary.SMOOTHING_DECAY = 0.0

    classifier = cfg.MODEL.CLASSIFIER = CfgNode()
    # "linear", or "cosine" to score a box by the cosine between its features and each class's row.
    classifier.TYPE = "linear"
    # The factor on those cosines. At -1 it is learned, starting from 20.
    classifier.COSINE_SCALE = 20.0
    # Whether the cosine normalises the two halves of Eq. 3 each on its own, or as one vector.
    classifier.HALVES_APART = True
    # The probability of dropping each input of the classifier. Box regression keeps all of them.
    classifier.DROPOUT = 0.0

    calibration = cfg.MODEL.CALIBRATION = CfgNode()
    # Whether a frozen image encoder rescores the boxes at test time; see docs/calibration.md.
    calibration.ENABLED = False
    # The formula that joins the two scores: "default", or one that an extension registers.
    calibration.PRESET = "default"
    # The encoder: the name of a timm model, or "local-dir:PATH" for one in a folder.
    calibration.ENCODER = "vit_small_patch14_dinov2.lvd142m"
    # The encoder sees each image at about SIZE x SIZE pixels. At 0 the image keeps its own size.
    calibration.SIZE = 266
    # The encoder's share of a novel class's score, from 0 to 1.
    calibration.WEIGHT = 0.7
    # The encoder's share of a base class's score, from 0 to 1.
    calibration.BASE_WEIGHT = 0.5
    # The factor on a box's cosines with the class prototypes, before their softmax.
    calibration.TEMPERATURE = 20.0
