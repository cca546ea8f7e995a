# The model in the authors' released code, in place of the paper's equations.
MODEL:
  DICTIONARY: {PRESET: released}
  ROI_BOX_HEAD: {FC_DIM: 512}
