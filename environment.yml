# The environment that `make` builds in .venv/. `conda env create` reads it too.
# Detectron2 is not on PyPI. `make` takes its CUDA build where there is an NVIDIA driver.
name: svdfsod
channels:
  - conda-forge
dependencies:
  - python 3.12.*
  - detectron2 0.6.*
  - pytorch 2.10.*
  - torchvision
  - pip
