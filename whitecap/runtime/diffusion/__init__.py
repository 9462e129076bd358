"""Sampling: schedulers, Adaptive Annealing Sampling, the denoiser, the VAE, text, noise and plans."""
