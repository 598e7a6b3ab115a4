"""Models by name."""

from remate.checkmate._models import MODEL_NAMES, get_keras_model

__all__ = ["MODEL_NAMES", "get_keras_model"]
