"""Backbones, and the head that goes on any of them."""

from adacal_jax.models.classifier import MODELS as MODELS
from adacal_jax.models.classifier import Classifier as Classifier
from adacal_jax.models.classifier import build_backbone as build_backbone
