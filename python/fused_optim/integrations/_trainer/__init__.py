"""The parts of `attach`, which is for Hugging Face's Trainer."""
