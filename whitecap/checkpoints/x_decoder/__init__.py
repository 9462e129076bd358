"""X-Decoder (Zou and others, CVPR 2023) with the Focal-T backbone, as far as semantic segmentation needs it.

Attributes are named as the published file names its tensors.
"""
