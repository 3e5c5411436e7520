"""What the installed torch allows."""

import torch

HAS_PYTHON_BACKENDS = torch.__version__ >= "2.16.0.dev0"
"""From that version a backend in Python can serve one device, behind torch's dispatcher."""
