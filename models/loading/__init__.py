"""From a Hugging Face checkpoint's files to a model on the device. `checkpoint.py` is the way in."""
