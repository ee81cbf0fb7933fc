"""Tacos on arrays: graphs, inputs, views, losses, training, clustering and the decoder.

Only `network`, `losses` and `training` import torch.
"""
